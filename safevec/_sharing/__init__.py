"""Warns where environments share more or less than under the class that safevec replaces, and that changes.

Packed environments share a process, where ``SubprocVecEnv`` gives each its own. Those from ``make_vec_env`` share
nothing with the trainer, where SB3's function of that name lets them share everything.

    neighbours.py        warns if the environments in one worker change what they share
    process_files.py     finds a file that several of them write, because it is named after their process
    trainers_changes.py  warns if the trainer changes what environments from ``make_vec_env`` have a copy of
    workers_changes.py   warns if such an environment changes its copy
    reach.py             finds the variables and classes that those two watch
    data_watch.py        finds the changes in what an environment or a factory holds
    late_modules.py      finds those in a module that is imported inside a function
"""
