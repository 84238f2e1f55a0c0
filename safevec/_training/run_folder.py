"""The folder of a run: its lock, and its checkpoints, each of which is one zip file.

A checkpoint is written under another name, flushed to the disk and then renamed, so a kill or a full disk leaves the
earlier ones as they were. The zip format's own checksums show any later damage.
"""

import errno
import json
import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from safevec._errors import BadValueError, MisuseError
from safevec._warnings import warn

FORMAT_VERSION = 1
_FORMAT = "safevec run"
_ABOUT = "about.json"
_NAME = re.compile(r"checkpoint-(\d+)\.zip")


class RunFolder:
    """This process's use of one folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.learn_calls = 0
        self._lock = FileLock(path / "lock", thread_local=False)
        self._latest: Path | None = None  # This checkpoint is known to be whole.
        self._damaged: set[Path] = set()

    def lock(self) -> None:
        """Make the folder ours, or raise an error if another trainer has it. A process's end frees it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise MisuseError(
                f"another trainer is using the folder {self.path}. Stop that one, or give each run its own folder. "
                "If the two also share Monitor files, building these environments has erased that trainer's rows."
            ) from None

    def unlock(self) -> None:
        """Let other trainers use the folder."""
        self._lock.release(force=True)

    def _checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints by their numbers, the oldest first."""
        found = {int(name[1]): path for path in self.path.iterdir() if (name := _NAME.fullmatch(path.name))}
        return dict(sorted(found.items()))

    def latest(self) -> tuple[Path, dict[str, Any]] | None:
        """Return the newest checkpoint that is whole, with what it says about itself. Warn of each that is not."""
        for path in reversed(self._checkpoints().values()):
            try:
                about = _read_about(path, check_all=path != self._latest)
            except Exception as error:
                # If the disk or the network has failed, the file may be whole, and training must not go on without it.
                if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno != errno.EINVAL):
                    raise
                warn(f"the checkpoint {path} is damaged ({error}), and is passed over.")
                self._damaged.add(path)
                continue
            if about["version"] > FORMAT_VERSION:
                raise BadValueError(
                    f"{path} has format version {about['version']}, and this safevec reads up to version "
                    f"{FORMAT_VERSION}. Upgrade safevec."
                )
            self._latest = path
            return path, about
        return None

    def write(self, about: dict[str, Any], fill: Callable[[zipfile.ZipFile], None]) -> None:
        """Add a checkpoint, and then delete all others but the one before it."""
        earlier = self._checkpoints()
        path = self.path / f"checkpoint-{max(earlier, default=0) + 1:06}.zip"
        unfinished = self.path / "unfinished.tmp"
        try:
            with open(unfinished, "wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(_ABOUT, json.dumps({"format": _FORMAT, "version": FORMAT_VERSION, **about}))
                    fill(archive)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        for old in set(earlier.values()) - {self._latest}:
            if old in self._damaged:  # Its weights may still be worth rescuing by hand.
                old.replace(old.with_suffix(".damaged"))
            else:
                old.unlink()
        self._latest = path


def _read_about(path: Path, check_all: bool) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        if check_all and (damaged := archive.testzip()) is not None:
            raise zipfile.BadZipFile(f"its part {damaged} has a wrong checksum")
        about = json.loads(archive.read(_ABOUT))
    if about["format"] != _FORMAT:
        raise ValueError("it is no checkpoint of a run")
    return about
