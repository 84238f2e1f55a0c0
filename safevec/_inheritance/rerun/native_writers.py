"""Tells of a file that torch, OpenCV, h5py or ffmpeg is about to overwrite, which Python does not open itself."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from safevec._system.imports import when_imported

Listener = Callable[[Any], None]  # This is given the file's path.


def watch_native_writers(listener: Listener) -> None:
    """From now on, call the listener before one of these libraries overwrites a file. None is imported for that."""
    when_imported("torch", functools.partial(_watch_torch, listener))
    when_imported("cv2", functools.partial(_watch_opencv, listener))
    when_imported("h5py", functools.partial(_watch_h5py, listener))
    sys.addaudithook(functools.partial(_watch_ffmpeg, listener))
    copy_files_through_python()


def copy_files_through_python() -> None:
    """Make ``shutil.copy2`` use ``open`` from now on. On Windows it prefers a native copy, which no hook sees."""
    if sys.platform == "win32":
        import _winapi

        vars(_winapi).pop("CopyFile2", None)


def _watch_torch(listener: Listener, torch: Any) -> None:
    real = torch.save

    @functools.wraps(real)
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        _tell(listener, f)
        return real(obj, f, *args, **kwargs)

    torch.save = save


def _watch_opencv(listener: Listener, cv2: Any) -> None:
    real_imwrite = cv2.imwrite

    @functools.wraps(real_imwrite)
    def imwrite(filename: Any, *args: Any, **kwargs: Any) -> Any:
        _tell(listener, filename)
        return real_imwrite(filename, *args, **kwargs)

    cv2.imwrite = imwrite
    if not isinstance(cv2.VideoWriter, type):  # A rerun has replaced it just now, and will refuse it.
        return

    class VideoWriter(cv2.VideoWriter):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            _tell(listener, args[0] if args else kwargs.get("filename"))
            super().__init__(*args, **kwargs)

    cv2.VideoWriter = VideoWriter


def _watch_h5py(listener: Listener, h5py: Any) -> None:
    real = h5py.File.__init__

    @functools.wraps(real)
    def open_file(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode == "w":
            _tell(listener, name)
        real(self, name, mode, *args, **kwargs)

    h5py.File.__init__ = open_file


def _watch_ffmpeg(listener: Listener, event: str, arguments: tuple[Any, ...]) -> None:
    """imageio, MoviePy and Matplotlib write videos through this program. Its output comes last, and -y overwrites."""
    if event != "subprocess.Popen":
        return
    _, command, directory, _ = arguments
    if isinstance(command, list | tuple) and "-y" in command and "ffmpeg" in os.path.basename(os.fsdecode(command[0])):
        output = [os.fsdecode(word) for word in command if word != "-y"][-1]
        _tell(listener, os.path.join(os.fsdecode(directory or ""), output))


def _tell(listener: Listener, target: Any) -> None:
    if isinstance(target, str | bytes | os.PathLike):  # Otherwise it is a file that Python has opened.
        listener(target)
