"""Answers an environment that looks for a name in ``__main__``, as ``pickle`` and ``torch.load`` do.

A worker that has not run the script again has none of its names there.
"""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from safevec._inheritance.carried.registry import Parcel
from safevec._inheritance.own_modules import is_own
from safevec._inheritance.rerun.confinement import WarnOnce
from safevec._transport.class_copies import find_received_class


class TrainersMain(NamedTuple):
    """What the trainer's ``__main__`` has."""

    names: frozenset[str] = frozenset()
    file: str | None = None


def describe_main() -> TrainersMain:
    """Look at ``__main__`` in the trainer."""
    main = vars(sys.modules["__main__"])
    # Libraries probe every module for private names and for other modules. Such a lookup is worth no warning.
    names = [name for name, value in main.items() if not name.startswith("_") and type(value) is not ModuleType]
    return TrainersMain(frozenset(names), main.get("__file__"))


def answer_for_the_script(objects: Mapping[str, Parcel], trainers: TrainersMain, warn_once: WarnOnce) -> None:
    """Give ``__main__`` these objects and the classes that came with the factories, and warn of the script's others."""
    main = vars(sys.modules["__main__"])

    def look_up(name: str) -> Any:
        if name in objects:
            return main.setdefault(name, objects[name].open())
        # Only the user's code is told of the file. ``multiprocessing`` would run it in each process that it starts.
        if name == "__file__" and trainers.file is not None and is_own(sys._getframe(1).f_code.co_filename):
            return trainers.file
        # safevec tries plain ``pickle`` first, and has a better way for the script's objects when that fails.
        is_users = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] != "safevec"
        if is_users and (cls := find_received_class(name)) is not None:
            return cls
        if is_users and name in trainers.names:
            warn_once(
                f"__main__.{name}",
                f"an environment looks for `{name}` in the script, as a pickle of such an object does, and workers do "
                "not have it. Move it into a module, or define it outside the script's "
                "`if __name__ == '__main__':` block and pass rerun_main=True.",
            )
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    main["__getattr__"] = look_up
