"""States: tensors in nested tuples, whose rows are on the last axis but one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rnnx._core import Tensor
from rnnx._core.convert import as_tensor, as_tensors
from rnnx.backends.array import Shape
from rnnx.backends.errors import DTypeError


def map_state(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    if isinstance(state, (tuple, list)):
        return tuple(map_state(function, part) for part in state)
    return None if state is None else function(as_tensor(state))


def detach_state(state: Any) -> Any:
    """The same state, cut off from the graph, for truncated backpropagation through time.

    Args:
        state: A state as any cell or sequence module returns it.

    Returns:
        A state of the same structure and shapes.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        lstm = nn.LSTM(3, 8)
        _, state = lstm(rnnx.randn(10, 4, 3))
        h, c = nn.detach_state(state)
        assert not h.requires_grad
        ```
    """
    return map_state(lambda tensor: tensor.detach(), state)


def select_state(state: Any, rows: Any) -> Any:
    """The chosen rows of the batch, from every tensor of a state. It keeps the graph.

    Args:
        state: A state as any cell or sequence module returns it.
        rows: A vector of indices into the batch. They may repeat, as in a beam search.

    Returns:
        A state of the same structure, with a batch of `len(rows)`.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        _, state = nn.LSTM(3, 8)(rnnx.randn(10, 2, 3))
        h, c = nn.select_state(state, [1, 1, 0])
        assert h.shape == (1, 3, 8)
        ```
    """
    return map_state(lambda tensor: tensor[..., rows, :], state)


def tensors_in(state: Any) -> list[Tensor]:
    if isinstance(state, (tuple, list)):
        return [tensor for part in state for tensor in tensors_in(part)]
    return [state] if isinstance(state, Tensor) else []


def describe(state: Any) -> str:
    if isinstance(state, (tuple, list)):
        return f"a {type(state).__name__} of {len(state)}: ({', '.join(map(describe, state))})"
    return str(tuple(state.shape)) if hasattr(state, "shape") else type(state).__name__


def parts_of_state(state: Any, single: bool) -> list[Any]:
    return list(state) if not single and isinstance(state, (tuple, list)) else [state]


def checked_state(
    owner: object, state: Any, shapes: Sequence[Shape], single: bool, axes: str, like: Tensor | None
) -> Any:
    """A given state as tensors, with None for zeros. `single` means a tensor rather than a tuple."""
    if state is None:
        return None
    name, parts = type(owner).__name__, parts_of_state(state, single)
    fits = len(parts) == len(shapes) and isinstance(state, (tuple, list)) != single
    if not fits or any(p is not None and getattr(p, "shape", None) != s for p, s in zip(parts, shapes, strict=True)):
        expected = f"of shape {axes} = {shapes[0]}" if single else f"that is a tuple of shapes {axes} = {tuple(shapes)}"
        raise ValueError(
            f"{name} expects a state {expected}, got {describe(state)}. Pass None for zeros, or a state that it "
            "returned for this batch size; nn.select_state picks rows of one."
        )
    tensors = [None if part is None else as_tensor(part, like) for part in parts]
    for tensor in tensors:
        if tensor is not None and like is not None:
            check_like(tensor, like, f"{name}'s state")
    return tensors[0] if single else tuple(tensors)


def check_like(tensor: Tensor, like: Tensor, what: str) -> None:
    as_tensors([like, tensor], what)
    if tensor.dtype != like.dtype:
        raise DTypeError(
            f"{what} must be {like.dtype}, like its weights; got {tensor.dtype}. Convert it with .to(dtype=...)."
        )
