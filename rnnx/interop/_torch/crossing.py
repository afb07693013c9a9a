"""One call's tensors on their way from PyTorch to rnnx and back, and the one node that PyTorch's autograd sees."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor, random
from rnnx._core.autograd import record
from rnnx._core.context import context, setting
from rnnx._core.frames import users_level
from rnnx._ops.exchange import lent
from rnnx.backends import registry
from rnnx.backends.array import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array
from rnnx.backends.device import Device
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime.foreign import CUDA_MEMORY, HOST_MEMORY, ForeignContext
from rnnx.interop._torch import graphs, hooks
from rnnx.interop._torch.seeds import Seed

OUR_DTYPES = {torch.bool: BOOL, torch.int32: INT32, torch.int64: INT64, torch.float32: FLOAT32, torch.float64: FLOAT64}
THEIR_DTYPES = {ours: theirs for theirs, ours in OUR_DTYPES.items()}
NARROW = (torch.uint8, torch.int8, torch.int16)  # which cross as int32
# Whether the backward pass that is running has retain_graph. Where PyTorch does not tell, any may have.
_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def dlpack_device(torch_device: torch.device) -> tuple[int, int] | None:
    if torch_device.type == "cuda" and not torch.version.hip:
        return CUDA_MEMORY, torch_device.index
    return (HOST_MEMORY, 0) if torch_device.type == "cpu" else None


@functools.cache
def _host() -> Device:
    try:
        return registry.device("cpu")
    except DeviceError as error:
        warnings.warn(f"fuse runs on NumPy, which is slow. {error}", stacklevel=users_level())
        return registry.device("numpy")


def native_device(torch_device: torch.device) -> Device:
    """The one that can work in PyTorch's memory at `torch_device`."""
    memory = dlpack_device(torch_device)
    if memory is None:
        raise Untraceable(
            f"rnnx cannot work in the memory of {torch_device}. To copy to an OpenCL device, give fuse a device"
        )
    kind, number = memory
    try:
        return _host() if kind == HOST_MEMORY else registry.device(f"cuda:{number}")
    except DeviceError as error:
        raise Untraceable(f"rnnx cannot use {torch_device}. {error}") from None


def stream_of(torch_device: torch.device) -> int:
    return int(torch.cuda.current_stream(torch_device).cuda_stream) if torch_device.type == "cuda" else 0


def _host_view(tensor: torch.Tensor) -> NDArray[Any]:
    """As `tensor.numpy()`, which would make every later `resize_` of the user's tensor an error."""
    dtype = OUR_DTYPES[tensor.dtype]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    if not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"A tensor must have memory for its elements; got one of shape {tuple(tensor.shape)} whose storage has "
            "been freed, as FSDP frees a parameter's between calls. Gather it before the call."
        )
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tensor.shape,
        "strides": None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride()),
        "typestr": dtype.str,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=tensor))


def _applied(function: Any, *arguments: Any) -> Sequence[torch.Tensor]:
    outputs: Sequence[torch.Tensor] = function.apply(*arguments)
    return outputs


class Crossing:
    """Passes one call's tensors both ways. Nothing is kept for the next, so no write to a parameter goes unseen."""

    def __init__(self, torch_device: torch.device, dtype: torch.dtype, device: Device | None, widens: bool) -> None:
        """`torch_device` is where PyTorch's tensors are, and `device` where rnnx computes if that is not there too.

        `widens` admits half precision.
        """
        if graphs.is_dual():
            raise Untraceable("it is called under forward-mode differentiation")
        device = device or native_device(torch_device)
        self.torch_device, self.dtype, self.device, self.widens = torch_device, dtype, device, widens
        self._shares = device._dlpack_device is not None and device._dlpack_device == dlpack_device(torch_device)
        self._on_card = self._shares and device._dlpack_device != (HOST_MEMORY, 0)
        # Whether the backward pass will read PyTorch's memory.
        self._borrows = self._shares and not (torch.is_grad_enabled() and hooks.saves_through_hooks())
        self._entered: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self.seed = Seed()

    def beside(self) -> contextlib.AbstractContextManager[None]:
        return self.device.beside(
            ForeignContext(stream_of(self.torch_device), torch.get_num_threads(), torch._C.__file__)
        )

    def seeded(self) -> setting:
        """Inside it, this thread's draws follow PyTorch's random state."""
        return setting(random.thread, "state", self.seed.claimed())

    def spare(self) -> Crossing:
        """A copy for tensors that are only looked at, and so must not become inputs of the call."""
        twin = copy.copy(self)
        twin._entered = {}
        return twin

    @property
    def entered(self) -> list[torch.Tensor]:
        return [theirs for theirs, _ in self._entered.values()]

    def _usable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor without its graph, in a dtype and on a device that rnnx can take."""
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # as under torch.export
            raise Untraceable(f"it uses a {type(tensor).__name__}, which has no memory of its own to share")
        tensor = tensor.detach()
        if tensor.dtype == self.dtype and tensor.device == self.torch_device and tensor.layout == torch.strided:
            return tensor
        if tensor.is_floating_point() and (not tensor.ndim or (self.widens and tensor.element_size() < 4)):
            tensor = tensor.to(self.dtype)  # as in PyTorch, a tensor without axes widens nothing
        elif tensor.dtype in NARROW:
            tensor = tensor.int()
        if tensor.dtype not in OUR_DTYPES or tensor.layout != torch.strided:
            raise Untraceable(f"it uses a tensor of {tensor.dtype} and {tensor.layout}")
        if tensor.device != self.torch_device and tensor.ndim:
            raise Untraceable(f"it uses a tensor on {tensor.device}, and its input is on {self.torch_device}")
        return tensor.to(self.torch_device)

    def array(self, tensor: torch.Tensor) -> Array:
        tensor = self._usable(tensor).resolve_neg()
        if not self._shares:
            return self.device.upload(_host_view(tensor.cpu()))
        return self.device.borrow(_host_view(tensor) if tensor.is_cpu else tensor)

    def tensor(self, array: Array) -> torch.Tensor:
        """The array as a PyTorch tensor. On a card it is a copy in PyTorch's memory, which `record_stream` protects."""
        if not (self._shares and array.size):
            return torch.from_numpy(self.device.read(array)).to(self.torch_device)
        if not self._on_card:
            return from_dlpack(lent(array))
        result = torch.empty(array.shape, dtype=THEIR_DTYPES[array.dtype], device=self.torch_device)
        self.device.assign(self.array(result), array)
        return result

    def enter(self, tensor: torch.Tensor) -> Tensor:
        """A leaf, whose gradient will go back to PyTorch."""
        if id(tensor) not in self._entered:
            array = self.array(tensor)
            ours = Tensor._wrap(self.device.copy(array) if self._shares and not self._borrows else array)
            ours._requires_grad = tensor.requires_grad
            self._entered[id(tensor)] = tensor, ours
        return self._entered[id(tensor)][1]

    def gradient(self, given: torch.Tensor | None) -> Array | None:
        """A result's gradient as an array. PyTorch's autograd may give it as None, a zero tensor or a sparse one."""
        if given is None or given._is_zerotensor():
            return None
        if torch._C._functorch.is_legacy_batchedtensor(given) or torch._C._functorch.is_batchedtensor(given):
            raise RuntimeError(
                "A fused layer's backward pass takes one gradient at a time; got a batch of them. Leave out "
                "vectorize=True or is_grads_batched=True, or use torch.func.jacrev."
            )
        return self.array(given.to_dense())

    def _own_arrays(self, results: Sequence[Tensor], saved: Tensor) -> list[Array]:
        """Each is dense, and the caller may change it in place: no other result has it, nor does the backward pass."""
        if not self._shares or self._on_card:
            return [result._array for result in results]
        storage = saved._array.storage
        taken, arrays = {storage} if saved.requires_grad and storage.version.is_saved else set(), []
        for array in [result._array for result in results]:
            arrays.append(self.device.copy(array) if array.storage in taken or not array.contiguous else array)
            taken.add(arrays[-1].storage)
        return arrays

    def leave(self, results: Sequence[Tensor], saved: Tensor) -> Sequence[torch.Tensor]:
        """`saved` is what the backward pass may read, of which a result may be a view."""
        self.device.raise_fault()  # an id that was out of range: no later read of ours would tell of it
        self.seed.spend()
        pairs = list(zip(results, self._own_arrays(results, saved), strict=True))
        learning = [(result, array) for result, array in pairs if result.requires_grad]
        if not learning:
            return [self.tensor(array) for _, array in pairs]
        theirs, leaves = zip(*self._entered.values(), strict=True)
        self._entered = {}
        roots, arrays = zip(*learning, strict=True)
        outputs = iter(_applied(_Node, _Graph(self, leaves, roots, theirs if self._borrows else ()), arrays, *theirs))
        return [next(outputs) if result.requires_grad else self.tensor(array) for result, array in pairs]


class _Graph:
    """rnnx's own graph of the call."""

    def __init__(
        self, crossing: Crossing, leaves: Sequence[Tensor], results: Sequence[Tensor], borrowed: Sequence[torch.Tensor]
    ) -> None:
        self.crossing, self._leaves, self._results = crossing, leaves, results
        self._addresses = [(storage, storage.data_ptr()) for storage in map(torch.Tensor.untyped_storage, borrowed)]
        self._versions = [(tensor, tensor._version) for tensor in borrowed if not tensor.is_inference()]

    def _check_unwritten(self) -> None:
        """PyTorch leaves this out for a saved tensor that has been given hooks since the call."""
        if any(tensor._version != version for tensor, version in self._versions):
            raise RuntimeError(
                "A fused layer's input or parameter has been modified by an inplace operation between the call and its "
                "backward pass. Pass a clone, or call the layer inside torch.autograd.graph.saved_tensors_hooks."
            )

    def _check_unmoved(self) -> None:
        """PyTorch can free a storage's memory whoever has borrowed it, and counts that as no write."""
        if any(storage.data_ptr() != address for storage, address in self._addresses):
            raise RuntimeError(
                "The memory of a fused layer's input or parameter moved between the call and its backward pass, as it "
                "does in share_memory_(), in a storage's resize_(), and when FSDP reshards after forward. Move it "
                "before the call or after the backward pass, or keep this layer's parameters out of FSDP."
            )

    def gradients(self, of_results: Sequence[torch.Tensor | None], again: bool) -> list[torch.Tensor | None]:
        self._check_unmoved()
        self._check_unwritten()
        crossing = self.crossing
        if graphs.captures(crossing.torch_device):
            raise RuntimeError(
                "A CUDA graph cannot capture the backward pass of a fused call that ran outside it. Call the layer "
                "inside the capture too, where it takes PyTorch's own loop."
            )
        with crossing.beside(), setting(context, "grad_enabled", True):
            seeds = [crossing.gradient(given) for given in of_results]
            root = record(self._results[0]._array, self._results, lambda _: seeds)
            root.backward(root.detach(), retain_graph=again)
            found = [leaf.grad for leaf in self._leaves]
            for leaf in self._leaves:
                leaf.grad = None
            return [None if gradient is None else crossing.tensor(gradient._array) for gradient in found]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, arrays: Sequence[Array], *entered: torch.Tensor) -> Any:
        ctx.graph = graph
        ctx.save_for_backward(*entered)  # so that PyTorch refuses a pass after a write in place, or a second pass
        ctx.set_materialize_grads(False)
        return tuple(map(graph.crossing.tensor, arrays))

    @staticmethod
    def backward(ctx: Any, *of_results: torch.Tensor | None) -> Any:
        entered, again = ctx.saved_tensors, _keeps_graph()
        found = ctx.graph.gradients(of_results, again)
        if not again:
            ctx.graph = None
        found = [g if g is None else g.to(tensor.device) for g, tensor in zip(found, entered, strict=True)]
        if torch.is_grad_enabled():  # create_graph=True
            found = [g if g is None else _applied(_Final, [g], *entered, *of_results)[0] for g in found]
        return None, None, *found


class _Final(torch.autograd.Function):
    """A gradient, which depends on `sources` in a way that is not recorded."""

    @staticmethod
    def forward(ctx: Any, gradient: list[torch.Tensor], *sources: torch.Tensor | None) -> Any:
        return tuple(gradient)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError(
            "A fused layer or scan has no gradient of a gradient (a double backward). For this term of the loss, loop "
            "over the layer's step(), which is PyTorch's own, or over the scan's step."
        )
