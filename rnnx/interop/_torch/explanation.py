"""`rnnx.explain`, for a PyTorch model that has fused layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rnnx._observe.rehearsal import Rehearsal


class _OnCopies(TorchDispatchMode):
    """This thread's operations get copies of a model's buffers, so that nothing has to be written back to those.

    PyTorch's generators are forked only once this thread draws, since another may be drawing too.
    """

    def __init__(self, model: torch.nn.Module, undoing: contextlib.ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        storages = [buffer.untyped_storage() for buffer in model.buffers() if self._has_storage(buffer)]
        self._copies = {storage: storage.clone() for storage in storages}  # type: ignore[no-untyped-call]
        self._cards = list({parameter.device for parameter in model.parameters() if parameter.is_cuda})
        self._undoing, self._drew = undoing, False

    @staticmethod
    def _has_storage(tensor: torch.Tensor) -> bool:
        return type(tensor) is torch.Tensor and tensor.layout == torch.strided

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = self._copies.get(tensor.untyped_storage()) if self._has_storage(tensor) else None
        if storage is None:
            return tensor
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._drew and torch.Tag.nondeterministic_seeded in func.tags:
            self._drew = True
            self._undoing.enter_context(torch.random.fork_rng(self._cards))
        args, kwargs = tree_map_only(torch.Tensor, self._copy, (args, kwargs or {}))
        return func(*args, **kwargs)


def rehearse(model: torch.nn.Module, call: Callable[[], object]) -> dict[int, str]:
    """Makes a call, takes back what it changed, and gives each module's name by its id."""
    with contextlib.ExitStack() as undoing, _OnCopies(model, undoing):
        Rehearsal().run(call)
    return {id(module): name for name, module in model.named_modules()}
