"""What lets a user's pickle outlive any move of our private modules."""

from typing import Any, TypeVar

from safevec._errors import SafeVecError

_T = TypeVar("_T")
PICKLE_VERSION = 2  # A pickle of version 1 names no version.


def public(thing: _T) -> _T:
    """Make a class or a function pickle as ``safevec.<its name>``."""
    thing.__module__ = "safevec"
    return thing


class Stored:
    """The base of a frozen dataclass whose pickle has a version.

    A field that an older pickle lacks keeps its default.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {"version": PICKLE_VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version", 1)) > PICKLE_VERSION:
            raise SafeVecError(
                f"this {type(self).__name__} was pickled in format {version}, and this safevec reads up to format "
                f"{PICKLE_VERSION}. Upgrade safevec."
            )
        vars(self).update({name: value for name, value in state.items() if name != "version"})
