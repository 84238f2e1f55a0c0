"""Reads the source of the user's script and modules in the trainer. Nothing here runs the user's code.

running_script.py   finds the script, and the line that it has reached
harmless.py         recognises a top level that need not run again
script_analysis.py  lists the places where one file changes something that it has imported
per_process.py      finds the statements that are meant to differ by process
users_modules.py    reads each of the user's modules once, and follows their imports
needed_modules.py   finds the modules that environments may import
setting_finder.py   follows calls from one of the user's files into another
changes.py          finds the global variables that a function changes
statements.py       compiles a top level for the workers
syntax.py           answers small questions about a syntax tree
"""
