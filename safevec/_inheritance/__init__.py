"""What of the trainer's script, settings and logging reaches a worker.

A spawned worker starts with none of it. ``capture.py`` gathers it in the trainer, once, and ``apply.py`` applies it in
each new process. ``plan.py`` decides what workers do about the script, and ``factories.py`` pickles the factories.

    source/    reads the user's script and modules, to learn what they may set
    rerun/     runs their top levels again in a worker, and keeps that from doing harm
    carried/   copies settings from the trainer, such as Gymnasium's registry
    logs/      copies the logging levels, and brings a worker's records to the trainer's handlers
    lost/      warns of what reaches the workers in neither way

``own_modules.py`` tells the user's modules from installed ones, ``values.py`` takes fingerprints of their values, and
``functions.py`` finds the variables that a function uses.
"""
