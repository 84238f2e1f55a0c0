"""A policy's tensors arrive in a worker on the CPU. This makes the policy's own idea of its device say so too."""

import re
import types
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

from safevec._inheritance.functions import cells_of
from safevec._transport.class_copies import came_by_value

_ACCELERATOR = re.compile(r"(cuda|mps|xpu)(:\d+)?")
_DEVICE_NAME = re.compile(r"device|(^|_)dev($|_)", re.IGNORECASE)


def may_name_a_device(pickled: bytes) -> bool:
    """Return whether a pickle holds a word such as "cuda". If not, a worker need not search the policy."""
    return _ACCELERATOR.search(pickled.decode("latin-1")) is not None


def move_to_cpu(*roots: Any) -> None:
    """Change to "cpu" each variable, attribute or item that is called a device, and names an accelerator."""
    waiting = list(roots)
    seen = {}

    def visit(names: MutableMapping[Any, Any]) -> None:
        for name, value in list(names.items()):
            if type(value) is str and _ACCELERATOR.fullmatch(value) and _DEVICE_NAME.search(str(name)):
                names[name] = "cpu"
        waiting.extend(value for name, value in names.items() if str(name) != "__builtins__")

    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, types.ModuleType):
            continue
        seen[id(value)] = value
        if isinstance(value, dict):
            visit(value)
        elif isinstance(value, list | tuple):
            waiting.extend(value)
        elif isinstance(value, types.MethodType):
            waiting += value.__self__, value.__func__
        elif isinstance(value, types.FunctionType):
            if "__spec__" not in value.__globals__:  # It came by value, with globals of its own.
                visit(value.__globals__)
            for name, cell in cells_of(value).items():
                with suppress(ValueError):  # The cell may be empty.
                    own = {name: cell.cell_contents}
                    visit(own)
                    cell.cell_contents = own[name]
        elif isinstance(value, type):
            if came_by_value(value):
                own = dict(vars(value))
                visit(own)
                for name in [name for name, part in own.items() if part is not vars(value)[name]]:
                    setattr(value, name, own[name])
                waiting += value.__bases__
        else:
            waiting += type(value), getattr(value, "__dict__", None)
