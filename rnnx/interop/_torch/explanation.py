"""Lets `rnnx.explain` call PyTorch's code, and leave its tensors and its random state as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from rnnx.interop._torch.row_flow import tensors_in

_STATISTICS = ("running_mean", "running_var")  # which batch norm writes without declaring it


def _storage(tensor: torch.Tensor) -> Any:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain else None


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    formal = func._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    names = [each.name for each in formal if each.name in _STATISTICS or (each.alias_info and each.alias_info.is_write)]
    return [] if torch.Tag.inplace_view in func.tags else list(tensors_in([given.get(name) for name in names]))


class _CopyOnWrite(TorchDispatchMode):
    """Once this thread writes to memory that is older than the mode, its operations get a copy of that. So nothing has
    to be written back, over what another thread may have written.

    PyTorch's generators are forked only once this thread draws, since another may be drawing too.
    """

    def __init__(self, undoing: contextlib.ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undoing, self._drew = undoing, False
        self._copies: dict[Any, Any] = {}  # of the older storages that have been met; None until one is written
        self._made: set[int] = set()  # the addresses of newer ones
        self._leaves: set[int] = set()

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = self._copies.get(_storage(tensor))
        if storage is None:
            return tensor
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def _meet(self, tensor: torch.Tensor) -> None:
        storage = _storage(tensor)
        if storage is None or storage._cdata in self._made:
            return
        self._copies.setdefault(storage, None)
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._leaves:
            self._leaves.add(id(tensor))
            self._undoing.callback(setattr, tensor, "grad", tensor.grad)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._drew and torch.Tag.nondeterministic_seeded in func.tags:
            self._drew = True
            cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()  # type: ignore[no-untyped-call]
            self._undoing.enter_context(torch.random.fork_rng(list(cards)))
        for tensor in tensors_in((args, kwargs or {})):
            self._meet(tensor)
        for storage in map(_storage, _written(func, args, kwargs or {})):
            if storage in self._copies and self._copies[storage] is None:
                self._copies[storage] = storage.clone()
        args, kwargs = tree_map_only(torch.Tensor, self._copy, (args, kwargs or {}))
        result = func(*args, **kwargs)
        storages = map(_storage, tensors_in(result))
        self._made.update(own._cdata for own in storages if own is not None and own not in self._copies)
        return result


@contextlib.contextmanager
def changing_nothing() -> Iterator[None]:
    with contextlib.ExitStack() as undoing, _CopyOnWrite(undoing):
        yield
