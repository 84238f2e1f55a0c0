"""The file that ``safevec reproduce`` takes: a zip archive of ``header.json`` and ``content.pickle``.

The pickle is a dict of plain data. Some of its bytes are pickles in turn, which are opened only where the environment
is built.
"""

import json
import os
import pickle
import re
import secrets
import zipfile
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from safevec._errors import BadValueError
from safevec._replay.recording import Event

FORMAT_VERSION = 2
_FORMAT = "safevec recording"


class Content(NamedTuple):
    """What the file holds. The names of the fields belong to the format."""

    # The fault
    env: int
    phase: str
    cause: str
    fatal: Event | None  # This request was in flight.
    # The environment's circumstances
    seed: int | None
    restarts: int
    ports: tuple[int, int]  # These are base_port and ports_per_env.
    timeouts: tuple[float | None, float | None]  # These are start_timeout and step_timeout.
    on_nan: str
    # How it is built
    # These are its worker's factories, their large arrays, and its local index.
    factories: tuple[bytes, list[bytes], int]
    inheritance: Any  # See ``Inheritance.plain``.
    python: str  # The compiled code in there is for the Python with this tag.
    # These are cwd, sys.path, argv and variables.
    surroundings: tuple[str | None, list[str], list[str], dict[str, str]]
    wrapper_state: bytes | None
    settings: list[bytes]
    # How it was stepped
    stepping: tuple[Any, ...] | None
    recording: tuple[Any, ...] | None
    why_not: str | None
    imports: list[str] | None = None  # See ``Factories.imports``. Version 1 lacks this.


def write(folder: str, name: str | None, content: Content) -> str:
    """Write a new file in ``folder``, and return its path. ``name`` is the option of that name."""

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
    """Return a file's content, or raise an error that says why it cannot be used."""

    try:
        with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read("header.json"))
            if header["format"] != _FORMAT:
                raise KeyError
            is_known = header["version"] <= FORMAT_VERSION
            content = Content(**pickle.loads(archive.read("content.pickle"))) if is_known else None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise BadValueError(f"cannot read {path!r}: {error.strerror}") from None
    except Exception:  # Both zipfile and pickle raise almost any type for bytes that are not theirs.
        raise BadValueError(
            f"{path} is not a safevec recording, or is cut short or damaged. Pass a file that recordings= wrote; "
            "if it was copied, copy it again, as binary."
        ) from None
    if content is None:
        raise BadValueError(
            f"{path} has format version {header['version']}, and this safevec reads up to version {FORMAT_VERSION}. "
            "Upgrade safevec."
        )
    return content
