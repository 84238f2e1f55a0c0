"""Warns where a worker will differ from the trainer, since a setting is neither carried nor made again.

lost_effects.py      reads such settings from the source
comparison.py        finds them by comparing a worker's values with the trainer's; patches.py says which values of
                     installed modules to compare
handed_over.py       says which of the script's own variables to compare
lost_settings.py     warns of both kinds, apart from what volatile.py and overrides.py excuse
seeding.py           warns of draws that the script's seed misses
repeated_imports.py  warns where an environment's module undoes the trainer's work
late_binding.py      warns of factories that share a loop's variable
split_objects.py     warns of an object that is one in the trainer and two in a worker
"""
