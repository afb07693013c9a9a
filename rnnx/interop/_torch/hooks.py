"""PyTorch's hooks that a fused call could not run at each step."""

from __future__ import annotations

import torch
from torch.nn.modules import module as modules


def why_hooked() -> str | None:
    """Why global hooks keep a call from fusing, or None. A module's own are found as its code is traced."""
    if modules._global_forward_pre_hooks or modules._global_forward_hooks:
        return "PyTorch has a global forward hook, which must see each step"
    if not torch.is_grad_enabled():
        return None
    if modules._global_backward_pre_hooks or modules._global_backward_hooks:
        return "PyTorch has a global backward hook, which must see each step"
    return None


def saves_through_hooks() -> bool:
    """Whether saved-tensor hooks are on. PyTorch then lets a saved tensor be written, and trusts them for a copy."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("they are on"):  # the only public way to ask
            return False
    except RuntimeError:
        return True
