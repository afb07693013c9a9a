"""Reads the operands of the instruction that a traced frame is about to run.

CPython tells a trace function which instruction comes next, but not on which objects. Those are on the frame's value
stack, which has no Python interface, so it is read from memory. Nothing is ever written there.
"""

from __future__ import annotations

import _ctypes
import ctypes
import dis
import functools
import sys
import types
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEADER = object.__basicsize__
_TAG_BITS = 3  # since Python 3.14 a reference is tagged, and a small integer has both bits set
_NEWEST = (3, 15)  # of the versions whose frames and bytecode are known
_ENDS_OF_BLOCKS = frozenset({
    "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
})  # fmt: skip
_object_at = _ctypes.PyObj_FromPtr


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


@functools.lru_cache(maxsize=2048)
def _count_variables(code: types.CodeType) -> int:
    """Since Python 3.11, an argument that is also a cell is one variable."""
    cells = code.co_cellvars if sys.version_info < (3, 11) else set(code.co_cellvars) - set(code.co_varnames)
    return code.co_nlocals + len(cells) + len(code.co_freevars)


@functools.lru_cache(maxsize=2048)
def _depths(code: types.CodeType) -> dict[int, int]:
    """How many values are on the stack before each instruction, for Python 3.12 and 3.13, whose frames do not say."""
    instructions = list(dis.get_instructions(code))
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    waiting = [(0, 0), *((indices[handler.target], handler.depth + 1 + handler.lasti) for handler in handlers)]
    depths: dict[int, int] = {}
    while waiting:
        index, depth = waiting.pop()
        while instructions[index].offset not in depths:
            instruction = instructions[index]
            depths[instruction.offset] = depth
            effect = functools.partial(dis.stack_effect, instruction.opcode, instruction.arg)
            if instruction.opcode in dis.hasjrel:
                waiting.append((indices[instruction.argval], depth + effect(jump=True)))
            if instruction.opname in _ENDS_OF_BLOCKS:
                break
            # A generator is sent a value when it starts, which Python 3.12 leaves out of the count.
            index, depth = index + 1, depth + (1 if instruction.opname == "RETURN_GENERATOR" else effect(jump=False))
    return depths


class Stack:
    """A frame's variables, and above them its values. It is valid only until the frame returns or yields."""

    def __init__(self, frame: types.FrameType) -> None:
        self._code, self._frame = frame.f_code, id(frame) + _HEADER
        if sys.version_info < (3, 11):  # PyFrameObject.f_localsplus, which ends at f_valuestack
            self._variables = _word(self._frame + 6 * _WORD) - _count_variables(self._code) * _WORD
        else:  # _PyInterpreterFrame.localsplus
            self._frame = _word(self._frame + _WORD)
            self._variables = self._frame + (9 if sys.version_info < (3, 14) else 10) * _WORD
        self.offset = 0  # of the instruction that is about to run

    def _top(self) -> int:
        field = self._frame + 8 * _WORD
        if sys.version_info >= (3, 14):  # stackpointer
            return _word(field)
        if sys.version_info[:2] == (3, 11):  # stacktop, which counts the variables too
            return self._variables + ctypes.c_int.from_address(field).value * _WORD
        depth = (
            ctypes.c_int.from_address(field).value if sys.version_info < (3, 11) else _depths(self._code)[self.offset]
        )
        return self._variables + (_count_variables(self._code) + depth) * _WORD

    def operands(self, count: int) -> list[Any]:
        """The top values, deepest first, without the NULL that a call leaves for `self`."""
        top = self._top()
        words = [_word(top - index * _WORD) for index in range(count, 0, -1)]
        return [_object_at(word & ~_TAG_BITS) for word in words if word & ~_TAG_BITS and word & _TAG_BITS != _TAG_BITS]

    def unshared_top(self) -> list[Any]:
        """The top value if nothing else refers to it, so that it must have just been made."""
        word = _word(self._top() - _WORD)
        if not word or word & _TAG_BITS:  # a reference that is borrowed is not counted
            return []
        top = [_object_at(word)]
        return top if next(map(sys.getrefcount, top)) == 3 else []  # the stack's, the list's and map's

    def variable(self, index: int) -> Any:
        address = _word(self._variables + index * _WORD) & ~_TAG_BITS
        return _object_at(address) if address else None


def own_cells(code: types.CodeType) -> range | list[int]:
    """The indices of the variables that a frame shares with the functions that it defines."""
    if sys.version_info < (3, 11):
        return range(code.co_nlocals, code.co_nlocals + len(code.co_cellvars))
    names = [*code.co_varnames, *(name for name in code.co_cellvars if name not in code.co_varnames)]
    return [names.index(name) for name in code.co_cellvars]


@functools.cache
def is_readable() -> bool:
    """Whether this interpreter lays a frame out as `Stack` expects. The check compares addresses, and follows none."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] > _NEWEST or _WORD != 8:
        return False
    found: list[bool] = []

    def probe(argument: object) -> None:
        stack = Stack(sys._getframe())
        found.append(_word(stack._variables) & ~_TAG_BITS == id(argument))

    probe(object())
    return found[0]
