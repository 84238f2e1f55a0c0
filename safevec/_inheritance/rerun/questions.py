"""Recognises a program that only answers a question, and that a top level may therefore run again.

Many scripts ask git for their commit. Refusing that would cut short the asking function, and lose its later settings.
"""

import os
import re
from typing import Any

_SHELL = r"(\S*(sh -c|cmd\.exe /c) )?"
_GIT = r"(\S*[/\\])?git(\.exe)?( -C \S+)?"
_QUESTION = r"(rev-parse|rev-list|describe|log|show|status|diff|ls-files|cat-file|version|branch(?= --show-current))"
# With no other characters, a shell can neither write to a file nor start a second program.
_ARGUMENT = r"((?!--output)[\w./=:%@^~,'+-]+|2>/dev/null|2>&1)"
_ASKS_GIT = re.compile(rf"{_SHELL}{_GIT} {_QUESTION}( {_ARGUMENT})*")
# For each audit event that starts a program, this has the place of the command among its arguments.
_PLACE_OF_THE_COMMAND = {"subprocess.Popen": 1, "os.posix_spawn": 1, "os.system": 0}


def only_asks_git(event: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether this audit event starts git with a command that changes nothing."""
    if event not in _PLACE_OF_THE_COMMAND:
        return False
    command = arguments[_PLACE_OF_THE_COMMAND[event]]
    words = command if isinstance(command, list | tuple) else [command]
    line = " ".join(map(os.fsdecode, words)).replace('"', "")
    return bool(_ASKS_GIT.fullmatch(line))
