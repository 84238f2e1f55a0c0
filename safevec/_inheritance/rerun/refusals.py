"""The error by which a rerun refuses a call, and the list of what it has refused."""

import sys
import traceback

STARTS_A_THREAD = "starts a thread"
refusals: list[str] = []  # These are of the statement that is running.


class OutsideError(PermissionError):
    """The script has tried to reach outside the process."""

    def __init__(self, deed: str) -> None:
        super().__init__(deed)
        refusals.append(deed)  # The script may catch this error, and go on with a wrong answer.

    def is_direct(self) -> bool:
        """Return whether only Python's own library ran between the statement and the refusal."""
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(self.__traceback__)]
        packages = [module.partition(".")[0] for module in modules]
        _statements_own, *called = [package for package in packages if package != "safevec"]
        return sys.stdlib_module_names.issuperset(called)
