"""Tells the user's own code from what is installed."""

import os
import sys
import types

_LIBRARY = os.path.dirname(os.__file__)
_FOLDERS = (_LIBRARY, os.path.join(os.path.dirname(_LIBRARY), "DLLs"), os.path.dirname(os.path.dirname(__file__)))
_INSTALLED = tuple(os.path.normcase(folder + os.sep) for folder in _FOLDERS)


def is_own(path: str) -> bool:
    return not os.path.normcase(path).startswith(_INSTALLED) and "-packages" not in path


def own_modules() -> dict[str, str]:
    """The file of each one that is loaded, the script aside."""
    files = {}
    for name, module in list(sys.modules.items()):
        # Only plain modules are asked: a lazy one would load itself.
        path = vars(module).get("__file__") if type(module) is types.ModuleType else None
        if (
            isinstance(path, str)
            and is_own(path)
            and name == vars(module).get("__name__")
            and not name.endswith("_main__")
        ):
            files[name] = path
    return files
