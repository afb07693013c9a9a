"""`scan`'s arguments and its step's results, as trees of tensors. Each error names its leaf."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

from rnnx._core import trees
from rnnx._engine import inputs
from rnnx._observe.libraries import is_tensor
from rnnx._observe.tracer import note_made
from rnnx._scan.recurrence import Results, Spec
from rnnx.backends.errors import DTypeError
from rnnx.nn._recurrent.masks import Grid, axes_in_words

# Gives a leaf as a tensor of the framework's, or raises. It is told the leaf's name by a function, which is slow.
AsTensor = Callable[[Any, Callable[[], str]], Any]
_FORM = operator.attrgetter("shape", "dtype")


def _in_words(value: Any) -> str:
    if is_tensor(value):
        return f"a tensor of shape {tuple(value.shape)}"
    structure = trees.flatten(value)[0]
    return f"a {type(value).__name__}" if structure == trees.LEAF else structure.in_words()


def _tensors(root: str, tree: Any, as_tensor: AsTensor) -> tuple[trees.Structure, list[Any]]:
    structure, leaves = trees.flatten(tree)
    return structure, [as_tensor(leaf, lambda i=i: structure.names(root)[i]) for i, leaf in enumerate(leaves)]  # type: ignore[misc]


class TreeContract:
    """That of `step(state, x) -> (state, y)`, for one call.

    init    the state's leaves
    xs      the input's, with the steps first
    grid    the steps and the batch
    y       the outputs' structure, once a step has shown it
    casts   a float state that comes back in another precision is converted, as under autocast
    """

    def __init__(self, init: Any, xs: Any, steps: int | None, batch_first: bool, as_tensor: AsTensor) -> None:
        self._state, self.init = _tensors("init", init, as_tensor)
        self._x, given = _tensors("xs", xs, as_tensor)
        self._batch_first = batch_first
        self.grid = Grid("scan", batch_first, *self._sizes(given, steps))
        self._check_batch_and_device(given)
        self.xs = [leaf.transpose(0, 1) for leaf in given] if batch_first else given
        self.states = tuple([Spec(tuple(leaf.shape[1:]), leaf.dtype) for leaf in self.init])
        self.y: trees.Structure | None = None
        self.outputs: Sequence[Spec] | None = None
        self.casts = False

    @property
    def form(self) -> Hashable:
        return self._state, self._x

    @property
    def x(self) -> Any:
        """As the engine takes it."""
        return self.xs[0] if len(self.xs) == 1 else dict(enumerate(self.xs))

    def _sizes(self, xs: Sequence[Any], steps: int | None) -> tuple[int, int]:
        if steps is not None and (isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 0):
            raise ValueError(f"scan's steps must be an integer of at least 0; got {steps!r}.")
        for index, leaf in enumerate(self.init):
            if not leaf.ndim:
                raise ValueError(
                    f"scan needs the batch as the first axis of each tensor of the state; got "
                    f"{self._state.names('init')[index]} of shape (). Give each row its own, as in zeros(batch)."
                )
        if xs:
            return self._sizes_of_input(xs, steps)
        if steps is None:
            raise ValueError("scan needs xs, or else steps to say how many steps it takes; got neither.")
        if not self.init:
            raise ValueError("scan needs a tensor in init or in xs, which gives the batch; got none.")
        return int(steps), self.init[0].shape[0]

    def _sizes_of_input(self, xs: Sequence[Any], steps: int | None) -> tuple[int, int]:
        axes, leading = axes_in_words(self._batch_first), xs[0].shape[:2]
        for index, leaf in enumerate(xs):
            if leaf.ndim < 2 or leaf.shape[:2] != leading:
                names = self._x.names("xs")
                first = f", and {names[0]} of shape {tuple(xs[0].shape)}" if index else ""
                raise ValueError(
                    f"scan needs the same ({axes}) as the first two axes of each tensor of xs; got {names[index]} of "
                    f"shape {tuple(leaf.shape)}{first}. Expand what all rows share, and let step close over what all "
                    "steps share."
                )
        length, batch = leading[::-1] if self._batch_first else leading
        if steps is not None and steps != length:
            raise ValueError(
                f"scan got steps={steps}, and {self._x.names('xs')[0]} of shape ({axes}, ...) = {tuple(xs[0].shape)}. "
                "Leave steps out, or slice xs."
            )
        return length, batch

    def _check_batch_and_device(self, xs: Sequence[Any]) -> None:
        def name(index: int) -> str:
            return [*self._x.names("xs"), *self._state.names("init")][index]

        leaves = [*xs, *self.init]
        for index, leaf in enumerate(leaves):
            if index >= len(xs) and leaf.shape[0] != self.grid.batch:
                cure = f"xs is read as ({axes_in_words(self._batch_first)}, ...); check batch_first. " if xs else ""
                raise ValueError(
                    f"scan needs the batch, which is {self.grid.batch} in {name(0)}, as the first axis of each tensor "
                    f"of the state; got {name(index)} of shape {tuple(leaf.shape)}. {cure}Expand a state that all rows "
                    "share."
                )
            if leaf.device != leaves[0].device:
                raise ValueError(
                    f"scan needs its tensors on one device; got {name(0)} on {leaves[0].device} and {name(index)} on "
                    f"{leaf.device}. Move one with .to(device)."
                )

    @contextlib.contextmanager
    def widened(self, wider: Callable[[Any], Any]) -> Iterator[None]:
        """Inside it, each state has the dtype that `wider` gives for its own."""
        own, self.states = self.states, tuple([Spec(shape, wider(dtype)) for shape, dtype in self.states])
        try:
            yield
        except BaseException:
            self.y = self.outputs = None  # which a plain loop has in another precision
            raise
        finally:
            self.states = own

    def packed(self, states: Sequence[Any]) -> Any:
        return self._state.filled(states)

    def arguments(self, x: Any, states: Sequence[Any]) -> tuple[Any, Any]:
        arguments = self._state.filled(states), self._x.filled(inputs.named(x).values())
        note_made(arguments)
        return arguments

    def misfit(self, error: Exception, x: Any, batch: int, hint: str) -> Exception | None:
        if not hint:
            return None
        return ValueError(
            f"scan's step failed: {error}. It mixes the rows of its batch, so at this step it was given only the live "
            "ones. Make whatever else has a row for each a part of the state."
        )

    def results(self, returned: Any, batch: int) -> Results:
        if not isinstance(returned, (tuple, list)) or len(returned) != 2:
            raise ValueError(
                f"scan's step must return a pair, (state, y); got {_in_words(returned)}. To collect the states, return "
                "(state, state); to collect nothing, (state, None)."
            )
        state, y = returned
        states = self._leaves("state", self._state, self.states, state, batch)
        if self.y is None or self.outputs is None:
            self.y, self.outputs = self._first_outputs(y, batch)
        return self._leaves("y", self.y, self.outputs, y, batch), states

    def later_steps(
        self, function: Callable[..., Any], xs: Iterable[Any], states: Sequence[Any], batch: int
    ) -> Results:
        assert self.y is not None and self.outputs is not None
        packed, x_of, states_of, outputs_of = (
            self._state.filler(),
            self._x.filler(),
            self._state.opener(),
            self.y.opener(),
        )
        expected = [((batch, *shape), dtype) for shape, dtype in (*self.states, *self.outputs)]
        taken: list[Sequence[Any]] = []
        for x in xs:
            returned = function(packed(states), x_of((*x.values(),) if type(x) is dict else (x,)))
            try:
                state, y = returned if type(returned) is tuple else ()
                states = states_of(state)
                outputs: Sequence[Any] = (*outputs_of(y),)
                fits = [*map(_FORM, states), *map(_FORM, outputs)] == expected
            except (ValueError, AttributeError):
                fits = False
            if not fits:
                outputs, states = self.results(returned, batch)  # which converts a leaf, or names it
            taken.append(outputs)
        return taken, states

    def _first_outputs(self, y: Any, batch: int) -> tuple[trees.Structure, list[Spec]]:
        structure, leaves = trees.flatten(y)
        for index, leaf in enumerate(leaves):
            if not is_tensor(leaf) or leaf.shape[:1] != (batch,):
                raise (ValueError if is_tensor(leaf) else TypeError)(
                    f"scan's step must return tensors with the batch, of {batch}, as their first axis; got "
                    f"{_in_words(leaf)} for {structure.names('y')[index]}. Return a value for each row, and reduce "
                    "them after the scan."
                )
        return structure, [Spec(tuple(leaf.shape[1:]), leaf.dtype) for leaf in leaves]

    def _leaves(self, root: str, structure: trees.Structure, specs: Sequence[Spec], tree: Any, batch: int) -> list[Any]:
        try:
            leaves = structure.leaves_of(tree)
        except trees.MismatchError as error:
            raise ValueError(self._changed(root, root + error.path, error.expected.in_words(), error.found)) from None
        for index, (shape, dtype) in enumerate(specs):
            leaf = leaves[index]
            if getattr(leaf, "shape", None) != (batch, *shape) or not is_tensor(leaf):
                name, expected = structure.names(root)[index], f"a tensor of shape {(batch, *shape)}"
                raise ValueError(self._changed(root, name, expected, leaf))
            if leaf.dtype != dtype:
                if not (self.casts and dtype.is_floating_point and leaf.is_floating_point()):
                    raise DTypeError(
                        f"scan's step must return {structure.names(root)[index]} in {dtype}, as {_source(root)} has "
                        f"it; got {leaf.dtype}. Convert one of them with .to()."
                    )
                leaves[index] = leaf.to(dtype)
        return leaves

    @staticmethod
    def _changed(root: str, name: str, expected: str, found: Any) -> str:
        cure = "It returns (state, y), in that order. " if root == "state" else ""
        return (
            f"scan's step must return {name} as {expected}, as {_source(root)} has it; got {_in_words(found)}. {cure}"
            "No structure or shape may change from step to step."
        )

    def returned(self, results: Results) -> tuple[Any, Any]:
        """What `scan` returns."""
        outputs, finals = results
        assert self.y is not None
        return self._state.filled(finals), self.y.filled(outputs)


def _source(root: str) -> str:
    return "init" if root == "state" else "its first step"


def check_functions(step: Any, until: Any) -> None:
    if not callable(step):
        raise TypeError(f"scan's step must be a function of (state, x); got a {type(step).__name__}.")
    if until is not None and not callable(until):
        raise TypeError(f"scan's until must be a function of the state; got a {type(until).__name__}.")
