"""What of the trainer's script, settings and logging reaches a worker.

A spawned worker starts with none of it. ``capture.py`` gathers it in the trainer, once, and ``apply.py`` applies it in
each new process. The other files each have both halves of one kind of setting:

    the script      running_script.py finds it, and script.py decides whether its top level runs again; rerun.py runs
                    it, while file_guard.py and databases.py keep it from harming data, and file_locks.py
                    from hanging; command_line.py gives it its arguments
    its files       dropped_writes.py lets it read back what was held back, and new_files.py warns of those it adds
    its helpers     helper_modules.py chooses those that run again too, and helper_rerun.py imports them
    their source    script_analysis.py and harmless.py read one file; users_modules.py, needed_modules.py and
                    setting_finder.py follow imports and calls between files; statements.py compiles them
    modules         modules.py (``inherit=``)
    what is lost    lost_effects.py reads it from the source, and comparison.py finds it in a worker, with values.py and
                    patches.py; lost_settings.py warns of it, apart from what volatile.py and overrides.py excuse
    generators      global_generators.py seeds them, and seeding.py warns of draws that the script's seed misses
    libraries       settings.py, registry.py, main_module.py, absl_flags.py, gin_bindings.py, logs.py
    imports         repeated_imports.py warns where an environment's module undoes the trainer's work
    the factories   factories.py, late_binding.py, split_objects.py
    restarts        copies.py keeps a copy of a file that a restarted environment overwrites, and
                    native_writers.py tells it of those that native code writes
"""
