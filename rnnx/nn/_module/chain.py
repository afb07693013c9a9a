"""Members that are made of other members, as a Sequencer and a Sequential are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx.nn._module.member import Member, Writer, with_checked_rows
from rnnx.nn._module.module import Module


class Flat(Member):
    """A member whose state is a flat tuple itself, of which each entry is an entry of the Sequencer's."""

    def _from_entries(self, entries: Sequence[Any]) -> Any:
        return tuple(entries) if any(entry is not None for entry in entries) else None

    def _to_entries(self, state: Any) -> list[Any]:
        return list(state)


class Chain(Flat):
    """The members of a Sequencer or a Sequential, which run one after another."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self.members = [module._as_member() for module in modules]

    def _entry_count(self) -> int:
        return sum(member._entry_count() for member in self.members)

    def _looks_ahead(self) -> bool:
        return any(member._looks_ahead() for member in self.members)

    def _start(self, state: Any, batch: int) -> list[Any]:
        """One state for each member."""
        entries, started = iter(state or ()), []
        for member in self.members:
            own = [next(entries, None) for _ in range(member._entry_count())]
            started.append(member._start(member._from_entries(own), batch))
        return started

    def _run(self, x: Any, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Any, Any]:
        finals: list[Any] = []
        for member, given in zip(self.members, state, strict=True):
            x, final = member._run(x, layout, given, zeros_masked)
            finals += member._to_entries(final)
        return x, tuple(finals)

    def _export_to(self, writer: Writer, x: Any) -> Any:
        for member in self.members:
            x = writer.member(member, x)
        return x


class HookedChain(Chain):
    """A Sequential with forward hooks. They see rows, as a plain module's do."""

    def __init__(self, module: Module, modules: Sequence[Module]) -> None:
        super().__init__(modules)
        self.module = module

    def _run(self, x: Any, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Any, Any]:
        y, finals = super()._run(x, layout, state, zeros_masked)
        return with_checked_rows(self.module, self.module._through_hooks(lambda x: y, x), inputs.first(x)), finals

    def _export_to(self, writer: Writer, x: Any) -> Any:
        raise writer.refusal(self.module, "it has a forward hook")
