"""Tells of a file that torch, OpenCV, h5py or ffmpeg is about to overwrite, which Python does not open itself.

That is told by an audit event, as Python tells of ``open``, so one hook sees every writer.
"""

import functools
import os
import sys
from typing import Any

from safevec._system.imports import when_imported

OVERWRITE_EVENT = "safevec.overwrite"  # Its one argument is the file's path.


def announce_native_writes() -> None:
    """From now on, have these libraries raise ``OVERWRITE_EVENT``. None is imported for that.

    This must come before any code of the user's, which may keep a function, as ``from cv2 import imwrite`` does.
    """
    when_imported("torch", _watch_torch)
    when_imported("cv2", _watch_opencv)
    when_imported("h5py", _watch_h5py)
    sys.addaudithook(_watch_ffmpeg)
    copy_files_through_python()


def copy_files_through_python() -> None:
    """Make ``shutil.copy2`` use ``open`` from now on. On Windows it prefers a native copy, which no hook sees."""
    if sys.platform == "win32":
        import _winapi

        vars(_winapi).pop("CopyFile2", None)


def _watch_torch(torch: Any) -> None:
    real = torch.save

    @functools.wraps(real)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        _announce(f)
        return real(obj, f, *args, **kwargs)

    torch.save = save


def _watch_opencv(cv2: Any) -> None:
    real_imwrite = cv2.imwrite

    @functools.wraps(real_imwrite)
    def imwrite(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _announce(filename)
        return real_imwrite(filename, *args, **kwargs)

    class VideoWriter(cv2.VideoWriter):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            _announce(args[0] if args else kwargs.get("filename"))
            super().__init__(*args, **kwargs)

    cv2.imwrite = imwrite
    cv2.VideoWriter = VideoWriter


def _watch_h5py(h5py: Any) -> None:
    real = h5py.File.__init__

    @functools.wraps(real)
    def open_file(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode == "w":
            _announce(name)
        real(self, name, mode, *args, **kwargs)

    h5py.File.__init__ = open_file


def _watch_ffmpeg(event: str, arguments: tuple[Any, ...]) -> None:
    """imageio, MoviePy and Matplotlib write videos through this program. Its output comes last, and -y overwrites."""
    if event != "subprocess.Popen":
        return
    _, command, directory, _ = arguments
    if isinstance(command, list | tuple) and "-y" in command and "ffmpeg" in os.path.basename(os.fsdecode(command[0])):
        output = [os.fsdecode(word) for word in command if word != "-y"][-1]
        _announce(os.path.join(os.fsdecode(directory or ""), output))


def _announce(target: Any) -> None:
    if isinstance(target, str | bytes | os.PathLike):  # Otherwise it is a file that Python has opened.
        sys.audit(OVERWRITE_EVENT, target)
