"""Tells the user's own code from what is installed."""

import os
import sys
import types

from safevec._system.imports import module_of, once_per_class, usual_name

_LIBRARY = os.path.dirname(os.__file__)
_FOLDERS = (_LIBRARY, os.path.join(os.path.dirname(_LIBRARY), "DLLs"), os.path.dirname(os.path.dirname(__file__)))
_INSTALLED = tuple(os.path.normcase(folder + os.sep) for folder in _FOLDERS)


def is_own(path: str) -> bool:
    """Return whether a file is the user's own, and neither Python's, safevec's nor an installed package's."""
    return not os.path.normcase(path).startswith(_INSTALLED) and "-packages" not in path


def file_of(module: object) -> str | None:
    """Return a module's file, if it has one. Only a plain module is asked, since a lazy one would load itself."""
    path = vars(module).get("__file__") if type(module) is types.ModuleType else None
    return path if isinstance(path, str) else None


def is_script_or_own_module(name: object) -> bool:
    """Return whether this is the name of the script, or of one of the user's modules that is loaded."""
    if not isinstance(name, str):
        return False
    path = file_of(sys.modules.get(name))
    return usual_name(name) == "__main__" or (path is not None and is_own(path))


@once_per_class
def is_own_class(cls: type) -> bool:
    """Return whether the script or one of the user's modules has defined this class."""
    return is_script_or_own_module(module_of(cls))


def own_modules() -> dict[str, str]:
    """Return the file of each of the user's modules that is loaded, apart from the script."""
    files = {}
    for name, module in list(sys.modules.items()):
        path = file_of(module)
        if path is not None and is_own(path) and name == vars(module).get("__name__") and not name.endswith("_main__"):
            files[name] = path
    return files
