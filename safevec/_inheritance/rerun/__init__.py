"""Runs the user's top levels again in a worker, and keeps code that runs a second time from harming data.

top_level.py       runs a top level, one statement at a time
helper_modules.py  chooses the user's modules that run again too, and helper_rerun.py imports them
command_line.py    gives a top level its arguments
own_settings.py    keeps what a per-process statement sets
confinement.py     stops what would reach outside the process, with databases.py, file_locks.py, questions.py,
                   replaced_functions.py and unused_results.py; refusals.py has its error
file_guard.py      holds back changes to files; dropped_writes.py lets the code read them back, removed_files.py
                   hides those that it has removed, new_files.py warns of those that it adds, and open_files.py
                   and memory_maps.py look after those that it leaves open
copies.py          keeps a copy of a file that a restarted environment overwrites, and native_writers.py tells it
                   of those that native code writes
"""
