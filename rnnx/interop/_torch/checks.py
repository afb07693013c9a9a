"""A call's tensors, checked: their kinds, their shapes, their device and their precision."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from rnnx._core.convert import booleans
from rnnx._engine import inputs
from rnnx.backends.array import Shape
from rnnx.backends.errors import DTypeError
from rnnx.interop._torch import graphs
from rnnx.nn._module.state import describe, parts_of_state

_HALVES = (torch.float16, torch.bfloat16)


class Precision(NamedTuple):
    dtype: torch.dtype  # in which the call computes
    autocast: bool

    def widened_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype if dtype in _HALVES else dtype

    def widened(self, value: Any) -> Any:
        return value.to(self.dtype) if getattr(value, "dtype", None) in _HALVES else value


def tensors(name: str, what: str, given: Any, leading: Sequence[str]) -> Shape:
    """The sizes of the `leading` axes of a tensor, or of all in a dict."""
    parts, axes = list(inputs.named(given).values()), ", ".join(leading)
    if not parts or not all(isinstance(part, torch.Tensor) for part in parts):
        packed = isinstance(given, torch.nn.utils.rnn.PackedSequence)
        cure = "Only a whole input may be packed: pad this one." if packed else "Convert arrays with torch.as_tensor."
        raise TypeError(
            f"{name} expects {what} that is a PyTorch tensor or a dict of them; got {type(given).__name__}. {cure}"
        )
    sizes, *others = [tuple(part.shape[: len(leading)]) for part in parts]
    if len(sizes) < len(leading) or any(other != sizes for other in others):
        raise ValueError(
            f"{name} expects {what} of shape ({axes}, ...), alike in a dict; got {inputs.each(describe, given)}. "
            "For a single sequence, add a batch axis of size 1."
        )
    return sizes


def state_parts(name: str, state: Any, shapes: Sequence[Shape], single: bool) -> list[torch.Tensor | None]:
    if state is None:
        return [None] * len(shapes)
    parts = parts_of_state(state, single)
    fits = len(parts) == len(shapes) and isinstance(state, (tuple, list)) != single
    if not fits or not all(
        part is None or (isinstance(part, torch.Tensor) and part.shape == shape)
        for part, shape in zip(parts, shapes, strict=True)
    ):
        expected = f"tensor of shape {shapes[0]}" if single else f"tuple of tensors of shapes {tuple(shapes)}"
        raise ValueError(
            f"{name} expects a state that is a {expected}, got {describe(state)}. Pass None for zeros, or a state that "
            "it returned for this batch size; or check fuse's state_size."
        )
    for part in parts:
        if part is not None and not part.is_floating_point():
            raise DTypeError(f"{name} expects a state of floats; got {part.dtype}. Convert it with .float().")
    return parts


def precision(name: str, named: Iterable[tuple[str, torch.Tensor]]) -> Precision:
    """All the tensors must be on the device of the first, and the floats alike."""
    (first_name, first), *others = named
    kind = first.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtypes: dict[torch.dtype, str] = {}
    for what, tensor in ((first_name, first), *others):
        if tensor.device != first.device:
            raise ValueError(
                f"{name} needs its tensors on one device; got {first_name} on {first.device} and {what} on "
                f"{tensor.device}. Move one with .to(device)."
            )
        if tensor.dtype in _HALVES and not autocast:
            raise DTypeError(
                f"{name} computes in float32 or float64; got {what} in {tensor.dtype}. Convert it with .float(), or "
                "call the layer under torch.autocast, which does that."
            )
        if tensor.is_floating_point():
            dtypes.setdefault(torch.float32 if tensor.dtype in _HALVES else tensor.dtype, what)
    if len(dtypes) > 1:
        found = " and ".join(f"{what} in {dtype}" for dtype, what in dtypes.items())
        raise DTypeError(f"{name} needs its floats in one precision; got {found}. Convert one with .to(dtype).")
    return Precision(next(iter(dtypes), torch.get_default_dtype()), autocast)


def step_flags(name: str, what: str, given: Any, like: torch.Tensor) -> torch.Tensor | None:
    if given is None:
        return None
    stays = isinstance(given, torch.Tensor) and (given.dtype == torch.bool or graphs.why_traced(like.device))
    flags: torch.Tensor = given.bool() if stays else torch.tensor(booleans(given, what).copy())
    if flags.shape != like.shape[:1]:
        raise ValueError(
            f"{name}.step expects {what} of shape (batch,) = ({len(like)},), got {describe(flags)}. It needs one "
            "entry for each row."
        )
    return flags.to(like.device)
