"""A PyTorch cell's contract: what it is given at each step, and what it must return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rnnx.backends.array import Shape
from rnnx.nn._module.state import describe, parts_of_state

Inputs = torch.Tensor | dict[Any, torch.Tensor]
States = Sequence[torch.Tensor | None]  # None is zeros
Results = tuple[torch.Tensor, Sequence[torch.Tensor]]  # the outputs and the states after them


class Recurrence(NamedTuple):
    name: str
    function: Callable[..., Any]
    shapes: tuple[Shape, ...]  # of a row of each tensor of the state
    single: bool  # the state is a tensor, not a tuple
    output_size: int | None = None
    context: Inputs | None = None  # which `function` has been given, and takes another of by that keyword
    module: Any = None  # the user's cell; None for PyTorch's own, which are known to keep their rows apart
    drops_masked_rows: bool = False  # PyTorch's own steps give it the live rows alone, since it mixes them

    @property
    def output_shape(self) -> Shape:
        return self.shapes[0] if self.output_size is None else (self.output_size,)

    def packed(self, states: Sequence[Any]) -> Any:
        return states[0] if self.single else tuple(states)

    def state_in_words(self, batch: int) -> str:
        shapes = tuple((batch, *shape) for shape in self.shapes)
        return f"a tensor of shape {shapes[0]}" if self.single else f"a tuple of tensors of shapes {shapes}"

    def results(self, returned: Any, batch: int, dtype: torch.dtype) -> Results:
        """What `function` returned, checked."""
        output, state = None, returned
        if self.output_size is not None:
            output, state = returned if isinstance(returned, (tuple, list)) and len(returned) == 2 else (None, None)
        states = parts_of_state(state, self.single)
        tensors: list[Any] = [states[0] if self.output_size is None and states else output, *states]
        shapes = [tuple(part.shape) if isinstance(part, torch.Tensor) else None for part in tensors]
        expected = [(batch, *shape) for shape in (self.output_shape, *self.shapes)]
        if shapes != expected or isinstance(state, torch.Tensor) != self.single:
            raise self._misreturned(returned, batch)
        for part in tensors:
            if part.dtype != dtype:
                raise ValueError(f"{self.name}.forward must return {dtype}; got {part.dtype}. Convert it with .to().")
        return tensors[0], states

    def _misreturned(self, returned: Any, batch: int) -> ValueError:
        output = "" if self.output_size is None else f"an output of shape {(batch, self.output_size)}, and then "
        return ValueError(
            f"{self.name}.forward must return {output}its next state, {self.state_in_words(batch)}; got "
            f"{describe(returned)}. Check fuse's state_size. It needs an output_size too if, and only if, forward "
            "returns (output, state)."
        )
