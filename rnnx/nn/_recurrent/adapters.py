"""Adapters that make a member of a sequence module whose call runs the user's Python: a `forward`, or a hook."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx.nn._module.member import Member, Writer
from rnnx.nn._module.module import Module
from rnnx.nn._module.state import describe
from rnnx.nn._recurrent.masks import axes_in_words


class SequenceMember(Module, Member):
    """The part of a `SequenceModule` that an adapter needs."""

    batch_first = False

    @property
    def _axes(self) -> str:
        return axes_in_words(self.batch_first)


class _Adapter(Member):
    """The user's code sees whole sequences, in the module's own axes, and in the order in which they are run."""

    def __init__(self, module: SequenceMember) -> None:
        self.module = module

    def _entry_count(self) -> int:
        return self.module._entry_count()

    def _from_entries(self, entries: Sequence[Any]) -> Any:
        return self.module._from_entries(entries)

    def _to_entries(self, state: Any) -> list[Any]:
        return self.module._to_entries(state)

    def _looks_ahead(self) -> bool:
        return self.module._looks_ahead()

    def _swapped(self, part: Tensor) -> Tensor:
        return part.transpose(0, 1) if self.module.batch_first else part

    def _as_user_sees(self, x: Any, layout: Layout) -> Any:
        return inputs.each(lambda part: self._swapped(part.flip(0) if layout.reverse else part), layout.unpack(x))

    def _repacked(self, result: Any, layout: Layout, source: str) -> tuple[Any, Any]:
        """`source` is what returned the result, in words."""
        module = self.module
        axes = (layout.batch, layout.length) if module.batch_first else (layout.length, layout.batch)
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        if not is_pair or any(getattr(part, "shape", ())[:2] != axes for part in inputs.named(result[0]).values()):
            raise ValueError(
                f"In a Sequencer, {source} {type(module).__name__} must return the outputs, whose first axes are "
                f"({module._axes}) = {axes}, and the state; got {describe(result)}. Apply anything that changes those "
                "axes outside the Sequencer."
            )
        y = inputs.each(self._swapped, result[0])
        return layout.pack(inputs.each(lambda part: part.flip(0), y) if layout.reverse else y), result[1]


class Overridden(_Adapter):
    """A module with its own `forward` is called as a user would call it, and checks its state itself."""

    def _run(self, x: Any, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Any, Any]:
        module = self.module
        flags = {} if layout.is_dense else {"mask": layout.live, "reset": layout.cuts[:-1]}
        options: dict[str, Any] = {name: value.T if module.batch_first else value for name, value in flags.items()}
        if layout.context is not None and any(member._takes_context() for _, member in module._named_modules()):
            options["context"] = layout.context
        return self._repacked(module(self._as_user_sees(x, layout), state, **options), layout, "the forward of")

    def _export_to(self, writer: Writer, x: Any) -> Any:
        raise writer.refusal(self.module, "it has its own forward")


class Hooked(_Adapter):
    """A module with forward hooks runs as it would without them, so that a hook that only looks changes nothing."""

    def _start(self, state: Any, batch: int) -> Any:
        return state, self.module._start(state, batch)

    def _run(self, x: Any, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Any, Any]:
        module, (given, started) = self.module, state
        y, final = module._run(x, layout, started, zeros_masked)
        shown = self._as_user_sees(y, layout), final
        result = module._through_hooks(lambda x, state: shown, self._as_user_sees(x, layout), given)
        return self._repacked(result, layout, "a forward hook on")

    def _export_to(self, writer: Writer, x: Any) -> Any:
        raise writer.refusal(self.module, "it has a forward hook")
