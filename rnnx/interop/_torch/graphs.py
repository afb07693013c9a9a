"""Whether PyTorch is making a graph of a call. That would hold none of rnnx's work, and freeze what the host reads."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

_MODES = torch._C._TorchDispatchModeKey
_mode = torch._C._get_dispatch_mode
_early_mode: Any = torch._ops._get_dispatch_mode_pre_dispatch


def is_card(torch_device: torch.device) -> bool:
    return torch_device.type == "cuda"


def captures(torch_device: torch.device) -> bool:
    """Whether its current stream goes into a CUDA graph."""
    return is_card(torch_device) and torch.cuda.is_current_stream_capturing()


def is_dual() -> bool:
    """Whether forward-mode differentiation is on."""
    return forward_ad._current_level >= 0


def why_traced(torch_device: torch.device) -> str | None:
    """Why a call cannot fuse because PyTorch is tracing or capturing it, or None if it is not."""
    if torch._C._get_tracing_state():
        return "it is called under torch.jit.trace"
    if torch._C._are_functorch_transforms_active():
        return "it is called under torch.func"
    if _mode(_MODES.PROXY) or _early_mode(_MODES.PROXY) or _mode(_MODES.FAKE):
        return "it is called under torch.export, make_fx or a mode of fake tensors"
    if torch_device.type == "meta":
        return "its tensors are on the meta device"
    return "it is called while a CUDA graph is captured" if captures(torch_device) else None
