"""Reads which variables a compiled function uses, without calling it."""

import dis
import itertools
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from safevec._inheritance.source.changes import CHANGING_METHODS


def instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield this code's instructions, and those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from instructions_of(inner)


def operations_of(code: types.CodeType) -> list[tuple[str, Any]]:
    """Return what this code does, as each instruction's name and operand, in a form that follows from its source alone.

    Python compiles ``np.tanh(x)`` in one way beside ``import numpy as np``, and in another in a rerun's lone statement.
    """
    operations = []
    for each in instructions_of(code):
        if each.opname in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):  # The two ways may differ in how many they have.
            continue
        name = "LOAD_ATTR" if each.opname == "LOAD_METHOD" else each.opname
        is_a_jump = each.opcode in dis.hasjrel or each.opcode in dis.hasjabs  # Its target moves with those.
        operations.append((name, None if is_a_jump else each.argval))
    return operations


def inner_functions(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code of the functions, lambdas and classes that this code defines, and that may outlive its call."""
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            is_comprehension = inner.co_name.startswith("<") and inner.co_name != "<lambda>"
            yield from inner_functions(inner) if is_comprehension else [inner]


def uses_of_variable(code: types.CodeType, name: str) -> Iterator[str]:
    """Yield each attribute that this code takes from a local variable, and "" where it hands on the whole object."""
    is_in_a_cell = name in (*code.co_cellvars, *code.co_freevars)
    for load, use in itertools.pairwise(instructions_of(code)):
        # Since Python 3.13, one instruction may deal with two variables.
        names = load.argval if type(load.argval) is tuple else (load.argval,)
        if ("LOAD_DEREF" if is_in_a_cell else "LOAD_FAST") not in load.opname or name not in names:
            continue
        if name == names[-1] and use.opname.endswith(("_ATTR", "_METHOD")):
            yield use.argval
        else:
            yield ""


def read_globals(code: types.CodeType) -> list[str]:
    """Return the global variables and builtins that this code reads, also in the functions inside it."""
    return [each.argval for each in instructions_of(code) if each.opname == "LOAD_GLOBAL"]


def names_used_by(code: types.CodeType) -> set[str]:
    """Return the global variables, builtins and attributes that this code uses, also in the functions inside it."""
    return {each.argval for each in instructions_of(code) if each.opcode in dis.hasname}


def rebound_globals(function: types.FunctionType) -> list[str]:
    """Return the global variables that this function assigns."""
    return [each.argval for each in dis.get_instructions(function) if each.opname == "STORE_GLOBAL"]


def updates_an_attribute(function: types.FunctionType) -> bool:
    """Return whether this method plainly takes an attribute on from the value that it had."""
    # A method with no variable but ``self`` has no list or dict of its own to fill.
    has_only_self = function.__code__.co_nlocals == 1
    read = set()
    for before, instruction in itertools.pairwise(dis.get_instructions(function)):
        if before.opname == "LOAD_ATTR":
            read.add(before.argval)
        if instruction.opname == "STORE_ATTR" and instruction.argval in read:  # self.level += 1
            return True
        if instruction.opname == "STORE_SUBSCR" and has_only_self:  # self.config["level"] += 1
            return True
        is_of_an_attribute = before.opname == "LOAD_ATTR" and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_of_an_attribute and instruction.argval in CHANGING_METHODS:  # self.stages.pop()
            return True
    return False


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """Return the cell of each variable that this function takes from the functions around it."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def enclosed_values(function: types.FunctionType) -> dict[str, Any]:
    """Return the values in this function's cells, by their variables' names."""
    values = {}
    for name, cell in cells_of(function).items():
        with suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values
