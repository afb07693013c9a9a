"""What a PyTorch cell is traced on: tensors of PyTorch's that have no values, and stand for symbolic ones of rnnx's."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx.interop._torch.complex_numbers import Complex
from rnnx.interop._torch.crossing import NARROW, THEIR_DTYPES


class Memory:
    """What PyTorch would have a tensor and its views share. A write through one of them outdates the others."""

    def __init__(self, owner: object, dtype: torch.dtype | None = None) -> None:
        """`dtype` is what PyTorch has there. It is kept only if rnnx has another."""
        self.owner, self.dtype, self.writes = owner, dtype if dtype in NARROW else None, 0
        self.may_have_graph = torch.is_grad_enabled()


class Proxy(torch.Tensor):
    value: Tensor | Complex
    memory: Memory
    seen: int  # the writes to its memory that `value` includes
    part_of: tuple[Proxy, Any] | None  # what it was sliced from, and by which key
    detached_from: Proxy | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> NoReturn:  # type: ignore[override]
        raise Untraceable(f"it reaches {func} from compiled code, or uses a tensor that it kept from a fused call")

    @classmethod
    def of(cls, value: Tensor | Complex, torch_device: torch.device, memory: Memory) -> Proxy:
        dtype = THEIR_DTYPES[value.real.dtype].to_complex() if isinstance(value, Complex) else THEIR_DTYPES[value.dtype]
        made: Proxy = torch.Tensor._make_wrapper_subclass(
            cls, value.shape, dtype=memory.dtype or dtype, device=torch_device
        )
        made.value, made.memory, made.seen, made.part_of = value, memory, memory.writes, None
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"symbolic tensor(shape={self.value.shape}, dtype={self.value.dtype})"
