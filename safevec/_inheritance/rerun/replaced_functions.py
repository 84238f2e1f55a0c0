"""Replaces, for the length of a rerun, the functions for which an audit hook is not enough.

No hook sees a native writer, or before Python 3.12 a thread's start. And a hook can only raise an error, whereas a
replacement can let its caller go on. A module that is imported meanwhile may keep a replacement, which afterwards does
what the real function does.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, reduce, wraps
from types import CodeType
from typing import Any

from safevec._inheritance.rerun.file_guard import show_removed_files
from safevec._inheritance.rerun.refusals import STARTS_A_THREAD, OutsideError
from safevec._inheritance.rerun.unused_results import can_go_on
from safevec._system.imports import when_imported

Function = Callable[..., Any]

# These write from native code, where no audit hook sees it, or begin a run of an experiment tracker.
_NATIVE_WRITERS = {
    "cv2": ("VideoWriter", "imwrite", "FileStorage"),
    "torch": ("save",),
    "torch.jit": ("save",),
    "torch.onnx": ("export",),
    "torch.utils.tensorboard": ("SummaryWriter.__init__",),
    "tensorboardX": ("SummaryWriter.__init__",),
    "h5py": ("File.__init__",),
    "lmdb": ("open",),
    "duckdb": ("connect",),
    "dbm": ("open",),
    "pyarrow.parquet": ("write_table",),
    "safetensors.torch": ("save_file",),
    "wandb": ("init",),
    "mlflow": ("start_run",),
}
# These do their whole work within the call, and so may be left out.
_SAVERS = ("imwrite", "save", "export", "write_table", "save_file")
_PROGRAM_RUNNERS = ((os, "system"), (subprocess, "run"), (subprocess, "call"), (subprocess, "check_call"))


class ReplacedFunctions:
    """The replacements hold inside a ``with`` block.

    ``applies`` tells whether the script itself is making a call, and ``runner`` is the code that runs its statements.
    """

    def __init__(self, applies: Callable[[], bool], runner: CodeType) -> None:
        self._applies = applies
        self._runner = runner
        self._cleanup = ExitStack()
        self._has_ended = False

    def __enter__(self) -> None:
        self._replace(threading.Thread, "start", partial(self._refusing, STARTS_A_THREAD))
        when_imported("concurrent.futures.thread", self._replace_the_pools_map)
        for holder, name in _PROGRAM_RUNNERS:
            self._replace(holder, name, self._left_out_if_unused)
        for module, writers in _NATIVE_WRITERS.items():
            when_imported(module, partial(self._replace_writers, writers))

    def __exit__(self, *exception: object) -> None:
        self._has_ended = True
        self._cleanup.close()

    def _replace(self, holder: Any, name: str, wrap: Callable[[Function], Function]) -> None:
        if self._has_ended or not hasattr(holder, name):  # Its module may be imported only after the block.
            return
        real = getattr(holder, name)
        replacement = wraps(real, updated=())(wrap(real))

        def put_back() -> None:
            if getattr(holder, name) is replacement:  # Otherwise the script has patched it, which is a setting.
                setattr(holder, name, real)

        self._cleanup.callback(put_back)
        setattr(holder, name, replacement)

    def _replace_writers(self, writers: tuple[str, ...], module: Any) -> None:
        for dotted in writers:
            *owners, name = dotted.split(".")
            holder = reduce(lambda value, key: getattr(value, key, None), owners, module)
            deed = f"calls {module.__name__}.{dotted.removesuffix('.__init__')}"
            self._replace(holder, name, partial(self._refusing, deed))
            if name in _SAVERS:
                self._replace(holder, name, self._left_out_if_unused)

    def _replace_the_pools_map(self, module: Any) -> None:
        self._replace(module.ThreadPoolExecutor, "map", self._without_threads)

    def _refusing(self, deed: str, real: Function) -> Function:
        def refuse(*args: Any, **kwargs: Any) -> Any:
            only_reads = deed == "calls h5py.File" and kwargs.get("mode", args[2] if len(args) > 2 else "r") == "r"
            if not only_reads and self._applies():
                raise OutsideError(deed)
            return real(*args, **kwargs)

        return refuse

    def _left_out_if_unused(self, function: Function) -> Function:
        """Return a function that is refused as this one is, but lets its caller go on where that is safe."""

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except OutsideError:
                # The trainer's output is in a file that has a name, but not in one that this process has opened.
                writes_to_an_open_file = any(hasattr(each, "write") for each in (*args, *kwargs.values()))
                if writes_to_an_open_file or not can_go_on(sys._getframe(1), self._runner):
                    raise
                show_removed_files()
                return None

        return call

    def _without_threads(self, real: Function) -> Function:
        """Have a pool's ``map``, by which scripts load their data, work in this thread, where it is confined."""

        def map_here(pool: Any, function: Function, *iterables: Any, **options: Any) -> Any:
            if self._applies():
                return iter(list(map(function, *iterables)))
            return real(pool, function, *iterables, **options)

        return map_here
