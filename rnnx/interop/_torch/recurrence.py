"""A PyTorch cell's contract: what it is given at each step, and what it must return."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from rnnx._engine import inputs
from rnnx._scan.recurrence import Results, Spec
from rnnx.backends.array import Shape
from rnnx.nn._module.state import describe, parts_of_state

Inputs = torch.Tensor | dict[Any, torch.Tensor]
States = Sequence[torch.Tensor | None]  # None is zeros
CellResults = tuple[torch.Tensor, Sequence[torch.Tensor]]  # the one output, and the states after it


class CellContract(NamedTuple):
    name: str
    shapes: tuple[Shape, ...]  # of a row of each tensor of the state
    dtype: torch.dtype
    single: bool  # the state is a tensor, not a tuple
    output_size: int | None = None

    @property
    def form(self) -> Hashable:
        return self

    @property
    def states(self) -> Sequence[Spec]:
        return [Spec(shape, self.dtype) for shape in self.shapes]

    @property
    def output_shape(self) -> Shape:
        return self.shapes[0] if self.output_size is None else (self.output_size,)

    @property
    def outputs(self) -> Sequence[Spec]:
        return [Spec(self.output_shape, self.dtype)]

    def packed(self, states: Sequence[Any]) -> Any:
        return states[0] if self.single else tuple(states)

    def arguments(self, x: Any, states: Sequence[Any]) -> tuple[Any, Any]:
        return x, self.packed(states)

    def _state_in_words(self, batch: int) -> str:
        shapes = tuple((batch, *shape) for shape in self.shapes)
        return f"a tensor of shape {shapes[0]}" if self.single else f"a tuple of tensors of shapes {shapes}"

    def results(self, returned: Any, batch: int) -> Results:
        output, state = None, returned
        if self.output_size is not None:
            output, state = returned if isinstance(returned, (tuple, list)) and len(returned) == 2 else (None, None)
        states = parts_of_state(state, self.single)
        tensors: list[Any] = [states[0] if self.output_size is None and states else output, *states]
        shapes = [part.shape if isinstance(part, torch.Tensor) else None for part in tensors]
        expected = [(batch, *shape) for shape in (self.output_shape, *self.shapes)]
        if shapes != expected or isinstance(state, torch.Tensor) != self.single:
            raise self._misreturned(returned, batch)
        for part in tensors:
            if part.dtype != self.dtype:
                raise ValueError(
                    f"{self.name}.forward must return {self.dtype}; got {part.dtype}. Convert it with .to()."
                )
        return tensors[:1], states

    def later_steps(
        self, function: Callable[..., Any], xs: Iterable[Any], states: Sequence[Any], batch: int
    ) -> Results:
        taken = []
        for x in xs:
            outputs, states = self.results(function(x, self.packed(states)), batch)
            taken.append(outputs)
        return taken, states

    def _misreturned(self, returned: Any, batch: int) -> ValueError:
        output = "" if self.output_size is None else f"an output of shape {(batch, self.output_size)}, and then "
        return ValueError(
            f"{self.name}.forward must return {output}its next state, {self._state_in_words(batch)}; got "
            f"{describe(returned)}. Check fuse's state_size. It needs an output_size too if, and only if, forward "
            "returns (output, state)."
        )

    def misfit(self, error: Exception, x: Any, batch: int, hint: str) -> Exception | None:
        cure = hint or "Check fuse's state_size, and the input's features."
        if "dtype" in str(error):
            cure = f"The layer computes in {self.dtype}: convert its input or its parameters with .to()."
        return ValueError(
            f"{self.name}.forward(x, state) failed on an input of shape {inputs.each(describe, x)} and a state that is "
            f"{self._state_in_words(batch)}: {error}. {cure}"
        )
