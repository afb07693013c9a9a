"""Turns bytecode into reads, writes and calls. All that differs between Python's versions is here and in stack.py."""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rnnx._observe import calls, locations
from rnnx._observe.locations import ABSENT
from rnnx._observe.observer import Observer
from rnnx._observe.stack import Stack

_IN_PLACE = {
    "+=": "__iadd__", "-=": "__isub__", "*=": "__imul__", "/=": "__itruediv__", "//=": "__ifloordiv__",
    "%=": "__imod__", "**=": "__ipow__", "@=": "__imatmul__", "&=": "__iand__", "|=": "__ior__", "^=": "__ixor__",
    "<<=": "__ilshift__", ">>=": "__irshift__", "INPLACE_ADD": "__iadd__", "INPLACE_SUBTRACT": "__isub__",
    "INPLACE_MULTIPLY": "__imul__", "INPLACE_TRUE_DIVIDE": "__itruediv__", "INPLACE_FLOOR_DIVIDE": "__ifloordiv__",
    "INPLACE_MODULO": "__imod__", "INPLACE_POWER": "__ipow__", "INPLACE_MATRIX_MULTIPLY": "__imatmul__",
    "INPLACE_AND": "__iand__", "INPLACE_OR": "__ior__", "INPLACE_XOR": "__ixor__", "INPLACE_LSHIFT": "__ilshift__",
    "INPLACE_RSHIFT": "__irshift__",
}  # fmt: skip
_ITERATE = {
    "GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE",
    "DICT_MERGE", "MATCH_SEQUENCE", "MATCH_MAPPING",
}  # fmt: skip
_USE_ONE = ("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "FORMAT_SIMPLE", "CONVERT_VALUE")
_TEST_TRUTH = ("IF_TRUE", "IF_FALSE", "IF_TRUE_OR_POP", "IF_FALSE_OR_POP", "TO_BOOL", "UNARY_NOT", "GET_LEN")
# What these leave on the stack may be a new object.
_PRODUCE = ("CALL", "BUILD_", "BINARY_", "INPLACE_", "UNARY_", "GET_", "MAKE_FUNCTION", "LOAD_ATTR", "LIST_TO_TUPLE")

Act = Callable[[Observer, types.FrameType, Stack], object]


class Instruction(NamedTuple):
    act: Act | None  # tells an observer what the instruction is about to do
    takes_result: bool  # of an instruction that may have made an object


def _on_operands(count: int, act: Callable[..., object]) -> Act:
    return lambda observer, frame, stack: act(observer, *stack.operands(count))


def _global(name: str, opname: str) -> Act:
    def act(observer: Observer, frame: types.FrameType, stack: Stack) -> None:
        location = locations.entry(frame.f_globals, name, name)
        if opname.startswith("LOAD"):
            observer.read(location)
        else:
            observer.write(location, stack.operands(1)[0] if opname.startswith("STORE") else ABSENT, "sets the global")

    return act


def _closure_variable(name: str, index: int, opname: str) -> Act:
    def act(observer: Observer, frame: types.FrameType, stack: Stack) -> None:
        cell = stack.variable(index)
        if observer.is_new(cell):
            return
        location = locations.variable(cell, name)
        if opname.startswith("LOAD"):
            observer.read(location)
        else:
            observer.write(location, stack.operands(1)[0] if opname.startswith("STORE") else ABSENT, "sets")

    return act


def _import(name: str) -> Act:
    """`from module import name`."""
    return lambda observer, frame, stack: calls.get_attribute(observer, stack.operands(1)[0], name)


def _call(count: int, names: Sequence[str] | None) -> Act:
    """The names of the keywords are on the stack if they are not given."""

    def act(observer: Observer, frame: types.FrameType, stack: Stack) -> None:
        function, *args = stack.operands(count)
        keywords = args.pop() if names is None else names
        first = len(args) - len(keywords)
        calls.call(observer, function, args[:first], dict(zip(keywords, args[first:], strict=True)))

    return act


def _call_unpacked(observer: Observer, function: Any, args: Any, kwargs: Any = None) -> None:
    calls.iterate(observer, args)
    known = list(args) if isinstance(args, (tuple, list)) else []
    calls.call(observer, function, known, kwargs if isinstance(kwargs, dict) else {})


def _match_class(observer: Observer, subject: Any, kind: Any, names: Sequence[str]) -> None:
    for name in (*getattr(kind, "__match_args__", ()), *names):
        calls.get_attribute(observer, subject, name)


def _act_of(instruction: dis.Instruction, code: types.CodeType, keywords: Sequence[str]) -> Act | None:
    opname, name, number = instruction.opname, instruction.argval, instruction.arg or 0
    operator = instruction.argrepr if opname == "BINARY_OP" else opname
    special = calls.call_special

    if opname.endswith("_GLOBAL") or opname == "LOAD_NAME":
        return _global(name, opname)
    if opname in ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF"):
        return _closure_variable(name, number + code.co_nlocals * (sys.version_info < (3, 11)), opname)
    if opname == "IMPORT_FROM":
        return _import(name)

    if opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return _on_operands(1, lambda o, owner: calls.get_attribute(o, owner, name))
    if opname == "LOAD_SUPER_ATTR":
        return _on_operands(2, lambda o, kind, owner: calls.get_attribute(o, super(kind, owner), name))
    if opname == "STORE_ATTR":
        return _on_operands(2, lambda o, value, owner: special(o, owner, "__setattr__", name, value))
    if opname == "DELETE_ATTR":
        return _on_operands(1, lambda o, owner: special(o, owner, "__delattr__", name))
    if opname == "MATCH_CLASS":
        return _on_operands(3, _match_class)

    if operator in ("BINARY_SUBSCR", "[]"):
        return _on_operands(2, lambda o, owner, key: special(o, owner, "__getitem__", key))
    if opname == "BINARY_SLICE":
        return _on_operands(3, lambda o, owner, start, stop: special(o, owner, "__getitem__", slice(start, stop)))
    if opname == "STORE_SUBSCR":
        return _on_operands(3, lambda o, value, owner, key: special(o, owner, "__setitem__", key, value))
    if opname == "STORE_SLICE":
        return _on_operands(4, lambda o, value, owner, *ends: special(o, owner, "__setitem__", slice(*ends), value))
    if opname == "DELETE_SUBSCR":
        return _on_operands(2, lambda o, owner, key: special(o, owner, "__delitem__", key))
    if opname == "CONTAINS_OP":
        return _on_operands(2, lambda o, key, owner: special(o, owner, "__contains__", key))

    if operator in _IN_PLACE:
        return _on_operands(2, lambda o, a, b: calls.update(o, _IN_PLACE[operator], a, b))
    if opname.startswith("BINARY_") or opname in ("COMPARE_OP", "MATCH_KEYS"):
        return _on_operands(2, calls.combine)
    if opname in _USE_ONE or opname == "FORMAT_WITH_SPEC" or opname == "FORMAT_VALUE":
        has_spec = opname == "FORMAT_WITH_SPEC" or (opname == "FORMAT_VALUE" and number & 4)
        return _on_operands(2 if has_spec else 1, calls.combine)
    if opname.endswith(_TEST_TRUTH):
        return _on_operands(1, calls.measure)
    if opname in _ITERATE:
        return _on_operands(1, calls.iterate)

    if opname == "CALL_FUNCTION_EX":
        has_keywords = sys.version_info >= (3, 14) or number & 1
        return _on_operands(2 + (sys.version_info >= (3, 11)) + has_keywords, _call_unpacked)
    if opname in ("CALL", "CALL_METHOD", "CALL_FUNCTION"):
        return _call(number + 1 + (opname != "CALL_FUNCTION"), keywords)
    if opname in ("CALL_KW", "CALL_FUNCTION_KW"):
        return _call(number + 2 + (opname == "CALL_KW"), None)
    return None


@functools.lru_cache(maxsize=2048)
def decoded(code: types.CodeType) -> dict[int, Instruction]:
    """The instructions that matter, by the offset at which a trace function meets them."""
    found: dict[int, Instruction] = {}
    keywords: Sequence[str] = ()
    prefix: int | None = None  # before Python 3.12, an instruction with a long argument is met at its first prefix
    produced = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            prefix = instruction.offset if prefix is None and sys.version_info < (3, 12) else prefix
            continue
        if instruction.opname == "KW_NAMES":
            keywords = code.co_consts[instruction.arg or 0]
        act = _act_of(instruction, code, keywords)
        takes_result = produced and instruction.opname != "POP_TOP"
        if act or takes_result:
            found[instruction.offset if prefix is None else prefix] = Instruction(act, takes_result)
        keywords = () if instruction.opname == "CALL" else keywords
        prefix, produced = None, instruction.opname.startswith(_PRODUCE)
    return found
