"""A step as a loop sees it: a function from an input and a list of states to lists of outputs and states.

Tensors and dtypes are those of whichever framework the step is written in.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from rnnx.backends.array import Shape

Results = tuple[Sequence[Any], Sequence[Any]]  # the outputs, and the states after them


class Spec(NamedTuple):
    shape: Shape  # of one row
    dtype: Any


class Contract(Protocol):
    """How a step takes its arguments, and what it must return."""

    @property
    def form(self) -> Hashable:
        """All that the step's code can tell of its arguments' containers."""

    @property
    def states(self) -> Sequence[Spec]: ...

    @property
    def outputs(self) -> Sequence[Spec] | None:
        """None until a step has shown them."""

    def packed(self, states: Sequence[Any]) -> Any:
        """The state as the step takes it."""

    def arguments(self, x: Any, states: Sequence[Any]) -> tuple[Any, Any]: ...

    def results(self, returned: Any, batch: int) -> Results:
        """What the step returned, checked."""

    def later_steps(
        self, function: Callable[..., Any], xs: Iterable[Any], states: Sequence[Any], batch: int
    ) -> Results:
        """Takes unmasked steps with the least Python, once `results` has passed one. Gives each step's outputs."""

    def misfit(self, error: Exception, x: Any, batch: int, hint: str) -> Exception | None:
        """A clearer error for one that the step has raised, if there is one."""


class Recurrence(NamedTuple):
    name: str
    function: Callable[..., Any]
    contract: Contract
    until: Callable[[Any], Any] | None = None
    context: Any = None  # tensors with a row for each of the batch's, which `function` takes by that keyword
    module: Any = None  # holds what the step uses. None if it is known to keep its rows apart
    drops_masked_rows: bool = False  # a plain loop gives it the live rows alone, since it mixes them

    def call(self, x: Any, states: Sequence[Any]) -> Any:
        """What the step returns, unchecked."""
        arguments = self.contract.arguments(x, states)
        return self.function(*arguments) if self.context is None else self.function(*arguments, context=self.context)

    def later_steps(self, xs: Iterable[Any], states: Sequence[Any], batch: int) -> Results:
        function = self.function if self.context is None else functools.partial(self.function, context=self.context)
        return self.contract.later_steps(function, xs, states, batch)

    def stops(self, states: Sequence[Any], batch: int) -> Any:
        """`until` of these states, as (batch,) booleans."""
        assert self.until is not None
        flags = self.until(self.contract.packed(states))
        shape, dtype = getattr(flags, "shape", None), getattr(flags, "dtype", None)
        if shape not in ((batch,), (batch, 1)) or not str(dtype).endswith("bool"):
            got = f"a {type(flags).__name__}" if shape is None else f"shape {tuple(shape)} in {dtype}"
            raise ValueError(
                f"scan's until must return a boolean for each row, of shape (batch,) = ({batch},); got {got}. Compare "
                "row by row, as in `state.token == end`, and reduce only along the other axes."
            )
        return flags if len(shape) == 1 else flags[:, 0]
