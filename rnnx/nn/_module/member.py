"""What a Sequencer, and the exporters, ask of each thing in a stack.

`Module._as_member` gives a module's `Member`. Cells and sequence modules are their own, and the rest get an adapter.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from rnnx._core import Tensor
from rnnx._core.frames import is_ours
from rnnx._engine import inputs
from rnnx._engine.layout import Layout
from rnnx.nn._module.state import describe


class Writer(Protocol):
    """Builds a graph for another runtime, in one direction and under one mask. Its values are opaque."""

    def member(self, member: Member, x: Any) -> Any: ...
    def reversed(self) -> Writer: ...
    def refusal(self, module: Any, reason: str) -> Exception: ...

    def plain(self, module: Any, x: Any) -> Any: ...
    def cell(self, cell: Any, x: Any) -> Any: ...
    def layer(self, layer: Any, x: Any) -> Any: ...
    def causal_conv(self, conv: Any, x: Any) -> Any: ...
    def add(self, module: Any, a: Any, b: Any) -> Any: ...
    def concat(self, module: Any, a: Any, b: Any) -> Any: ...
    def masked(self, x: Any) -> Any: ...


class Member:
    """A Sequencer's state is one flat tuple. By default a member's own state is one entry of it."""

    def _entry_count(self) -> int:
        return 1

    def _from_entries(self, entries: Sequence[Any]) -> Any:
        return entries[0] if entries else None

    def _to_entries(self, state: Any) -> list[Any]:
        return [state] * self._entry_count()

    def _looks_ahead(self) -> bool:
        """Whether an output depends on later steps."""
        return False

    def _start(self, state: Any, batch: int) -> Any:
        """A given state, checked, in the form that `_run` takes."""
        return state

    def _run(self, x: Any, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Any, Any]:
        """x, which is laid out by `layout` -> the outputs in that layout, and the final state.

        `zeros_masked` says that this module, or one around it, has already applied mask_zero.
        """
        raise NotImplementedError

    def _export_to(self, writer: Writer, x: Any) -> Any:
        """What `_run` computes in eval mode, in the writer's terms."""
        raise NotImplementedError


class PlainModule(Protocol):
    """What `Plain` needs of a `Module`."""

    _needs_features: bool

    def _named_modules(self) -> Iterator[tuple[str, Any]]: ...
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class Plain(Member):
    """A module that knows nothing of time. It runs once, on the rows of all the live steps."""

    def __init__(self, module: PlainModule) -> None:
        self.module = module
        for name, inner in module._named_modules():
            if inner._is_recurrent:
                raise ValueError(
                    f"{type(module).__name__} holds a {type(inner).__name__} (as {name[:-1]!r}), which would run "
                    "without its state in a Sequencer. Make it an nn.Cell, since cells nest, or pass its parts to the "
                    "Sequencer one by one."
                )

    def _entry_count(self) -> int:
        return 0

    def _run(self, x: Any, layout: Layout, state: Any, zeros_masked: bool = False) -> tuple[Any, Any]:
        module, name, given = self.module, type(self.module).__name__, inputs.first(x)
        if isinstance(x, dict) and is_ours(type(module).forward):
            raise ValueError(
                f"{name} takes one tensor; got a dict of {list(x)}. Pick or join them in a module before it."
            )
        if module._needs_features and given.ndim == 1:
            raise ValueError(
                f"{name} works on features, but its Sequencer gives it one number to a step and row. The input must be "
                "(steps, batch, features): for a single sequence, add a batch axis with x[:, None]."
            )
        return with_checked_rows(module, module(x), given), None

    def _export_to(self, writer: Writer, x: Any) -> Any:
        return writer.plain(self.module, x)


def with_checked_rows(module: object, y: Any, given: Tensor) -> Any:
    for part in inputs.named(y).values() or [y]:
        if not isinstance(part, Tensor) or part.shape[:1] != given.shape[:1]:
            raise ValueError(
                f"A Sequencer gives {type(module).__name__} one row for each live step, here {given.shape}, and needs "
                f"a tensor with as many rows back; got {describe(part)}. Apply anything that mixes steps outside the "
                "Sequencer."
            )
    return y
