"""Writes the Python functions that evaluate symbols for a replay."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rnnx.backends.symbolic.nested import found_in
from rnnx.backends.symbolic.scope import Symbol, Symbolic, symbols_in

_SPELLINGS: dict[Callable[..., Any], str] = {
    bool: "{}",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.getitem: "{}[{}]",
}


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> types.CodeType:
    return compile(source, __file__, "exec")


class Written:
    """Something other than a symbol that has to be made anew in each replay."""

    __slots__ = ()

    def written_by(self, writer: Writer) -> str:
        raise NotImplementedError


class Writer:
    """One straight-line function. `known` are the names of the symbols whose values it already has."""

    def __init__(self, parameters: str, known: Iterable[str] = ()) -> None:
        self.lines = [f"def generated({parameters}):"]
        self.known = dict.fromkeys(known)  # an ordered set
        self._constants: dict[int, tuple[str, Any]] = {}  # each with its name, by its id

    def add(self, line: str) -> None:
        self.lines.append("    " + line)

    def variable(self, expression: str) -> str:
        """The name of a new one, with this value."""
        self.add(f"{(name := f'x{len(self.lines)}')} = {expression}")
        return name

    def unpack(self, names: Sequence[str], source: str) -> None:
        """The expression `source` has the values of these symbols."""
        if names:
            self.add(f"{', '.join(names)}, = {source}")
            self.known.update(dict.fromkeys(names))

    def constant(self, value: Any) -> str:
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def call(self, function: Callable[..., Any], operands: Sequence[Any]) -> str:
        texts = [self.text(operand) for operand in operands]
        spelling = next((text for known, text in _SPELLINGS.items() if known is function), None)
        return spelling.format(*texts) if spelling else f"{self.constant(function)}({', '.join(texts)})"

    def evaluate(self, symbol: Symbol) -> None:
        if symbol.name not in self.known:
            assert symbol.function is not None, symbol.name
            self.add(f"{symbol.name} = {self.call(symbol.function, symbol.operands)}")
            self.known[symbol.name] = None

    def text(self, value: Any) -> str:
        """An expression for a value, after the lines that compute its symbols."""
        if isinstance(value, Symbolic):
            for symbol in symbols_in(value):
                self.evaluate(symbol)
            return value.source
        if isinstance(value, Written):
            return value.written_by(self)
        if value is None or type(value) in (int, bool):
            return repr(value)
        if not isinstance(value, list) and not found_in(value, (Symbolic, Written)):
            return self.constant(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.text(key)}: {self.text(item)}' for key, item in value.items())}}}"
        items = "".join(f"{self.text(item)}, " for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items})" if type(value) is tuple else f"{self.constant(type(value))}({items})"

    def function(self) -> Callable[..., Any]:
        namespace = dict(self._constants.values())
        exec(_compiled("\n".join([*self.lines, "    pass"])), namespace)
        # Each function needs code of its own, which the interpreter specialises for its globals.
        function: Any = namespace.pop("generated")
        function.__code__ = function.__code__.replace()
        return function  # type: ignore[no-any-return]
