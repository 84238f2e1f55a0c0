"""Warns where a worker will differ from the trainer, since a setting is neither carried nor made again.

lost_effects.py      reads such settings from the source
comparison.py        finds them by comparing a worker's values with the trainer's; patches.py says which values of
                     installed modules to compare
handed_over.py       finds the code that environments take from a rerun, and so which variables to compare
lost_settings.py     warns of both kinds, apart from what volatile.py and overrides.py excuse
process_settings.py  compares the settings that lie in no module, such as numpy's print options
seeding.py           warns of draws that the script's seed misses
repeated_imports.py  warns where an environment's module undoes the trainer's work
unique_objects.py    finds the objects that a copy cannot stand for, such as a module's sentinel
optuna_trials.py     warns of a parameter that only a copy of a trial has suggested
late_binding.py      warns of factories that share a loop's variable
copied_code.py       warns of what a copy of the script's code lacks, through searches.py, split_variables.py and
                     cached_results.py
late_imports.py      warns of a registration or a gin binding that a factory's import replaces
edited_files.py      warns of a file that was edited between the start and a later worker's
"""
