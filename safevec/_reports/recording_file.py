"""The file that ``safevec reproduce`` takes: a zip archive of ``header.json`` and ``content.pickle``.

The pickle is a dict of plain data. Some of its bytes are pickles in turn, which are opened only where the environment
is built.
"""

import json
import os
import pickle
import re
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from safevec._errors import BadValueError
from safevec._transport.recording import Event

FORMAT_VERSION = 1
_FORMAT = "safevec recording"


class Content(NamedTuple):
    # The fault.
    env: int
    phase: str
    cause: str
    fatal: Event | None  # the request in flight
    # The environment's life.
    seed: int | None
    restarts: int
    ports: tuple[int, int]  # base_port and ports_per_env
    timeouts: tuple[float | None, float | None]  # of the start, and of a step
    on_nan: str
    # How it is built.
    factories: tuple[bytes, list[bytes], int]  # its worker's, their large arrays, and its own position
    inheritance: tuple[Any, ...]
    python: str  # the tag of the compiled code in there
    surroundings: tuple[str | None, list[str], list[str], dict[str, str]]  # folder, sys.path, sys.argv, env_vars
    wrapper_state: bytes | None
    settings: list[bytes]
    # How it was stepped.
    stepping: tuple[Any, ...] | None
    recording: tuple[Any, ...] | None
    why_not: str | None


def write(folder: str, name: str | None, content: Content) -> str:
    import secrets
    import zipfile

    prefix = "" if name is None else re.sub(r"[^\w.]+", "_", name) + "-"
    path = os.path.join(
        folder, f"{prefix}{datetime.now():%Y%m%d-%H%M%S}-env{content.env}-{secrets.token_hex(4)}.safevec"
    )
    header = {"format": _FORMAT, "version": FORMAT_VERSION, "env": content.env, "cause": content.cause}
    os.makedirs(folder, exist_ok=True)
    with open(path, "xb") as file:
        try:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr("header.json", json.dumps(header))
                archive.writestr("content.pickle", pickle.dumps(content._asdict(), 5))
            file.flush()
        except OSError:
            with suppress(OSError):
                os.unlink(path)
            raise
    return path


def read(path: str) -> Content:
    import zipfile
    import zlib

    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read("header.json"))
            if header["format"] != _FORMAT:
                raise KeyError
            content = archive.read("content.pickle") if header["version"] <= FORMAT_VERSION else None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise BadValueError(f"cannot read {path!r}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, ValueError, TypeError, RuntimeError):
        raise BadValueError(
            f"{path} is not a safevec recording, or is cut short or damaged. Pass a file that recordings= wrote; "
            "if it was copied, copy it again, as binary."
        ) from None
    if content is None:
        raise BadValueError(
            f"{path} has format version {header['version']}, and this safevec reads up to version {FORMAT_VERSION}. "
            "Upgrade safevec."
        )
    return Content(**pickle.loads(content))
