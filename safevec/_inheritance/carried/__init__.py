"""Copies settings from the trainer to a worker. A file has both halves of one kind of setting.

settings.py           numpy's error handling, and the start method
registry.py           Gymnasium's registry
absl_flags.py         absl's flags
gin_bindings.py       gin's bindings
modules.py            the plain data of the modules in ``inherit=``
main_module.py        the names that an environment looks for in ``__main__``
global_generators.py  the seeds and states of ``random``, numpy and torch
"""
