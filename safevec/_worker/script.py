"""Runs the user's script again: all of it if the user said so, or else the statements that its settings need."""

import marshal
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from safevec._errors import MisuseError
from safevec._transport.messages import ScriptPart

_rerunning = False


def refuse_if_rerunning() -> None:
    if _rerunning:
        raise MisuseError(
            "the script starts environments at its top level, so running it again in a worker would start "
            "more without end. Put that code under `if __name__ == '__main__':`, or pass rerun_main=False."
        )


@contextmanager
def _running() -> Iterator[None]:
    global _rerunning
    before, _rerunning = _rerunning, True
    try:
        yield
    finally:
        _rerunning = before


def run_whole(main: dict[str, str]) -> None:
    from multiprocess.spawn import prepare

    with _running():
        prepare(main)


def run_part(part: ScriptPart, warn_once: Callable[[str, str], None]) -> None:
    from safevec._system.file_guard import RefusedError, protecting_files

    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
    left = dict(part.statements)

    def run(lines: list[tuple[int, int]]) -> None:
        with _running(), protecting_files():
            for line in [line for line in lines if line in left]:
                try:
                    exec(marshal.loads(left.pop(line)), vars(main))
                except RefusedError as error:
                    warn_once(
                        f"refused {line}",
                        f"{part.path}, line {line[0]}, was cut short in the workers: {error}. Move that under "
                        "`if __name__ == '__main__':`, or the settings after it into the factory.",
                    )

    def define(name: str) -> Any:
        """A pickle that an environment loads may name one of the script's classes."""
        if name in part.definitions:
            run(part.definitions[name])
        if name not in vars(main):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return vars(main)[name]

    vars(main).update(__file__=part.path, __package__=part.package, __getattr__=define)
    run(part.needed)
