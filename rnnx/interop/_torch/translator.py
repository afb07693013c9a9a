"""Follows a PyTorch cell's `forward` while rnnx traces it.

An operation on a proxy tensor is done by its equal in rnnx. Any other is PyTorch's own, and is done once for all
the steps, so it must neither draw random numbers nor write to anything that lasts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rnnx._compiler.frontend.symbolic import Untraceable
from rnnx._core import Tensor
from rnnx._core.context import context
from rnnx.interop._torch import composites, functions, names, statistics, writes
from rnnx.interop._torch.complex_numbers import Complex
from rnnx.interop._torch.crossing import NARROW, OUR_DTYPES, Crossing
from rnnx.interop._torch.names import Operation
from rnnx.interop._torch.proxy import Memory, Proxy
from rnnx.interop._torch.selections import Selection, Selections

_CONTAINERS = (tuple, list, dict)
_DTYPES = OUR_DTYPES | {torch.complex64: np.dtype(np.complex64), torch.complex128: np.dtype(np.complex128)}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Maps over nested tuples, lists and dicts. A `torch.Size` is a leaf, since `x.new` tells it from a tuple."""
    if not isinstance(value, _CONTAINERS) or type(value) is torch.Size:
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, part) for key, part in value.items()}
    parts = [mapped(function, part) if isinstance(part, _CONTAINERS) else function(part) for part in value]
    return parts if type(value) is list else type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)


def _has_proxy(args: Any, kwargs: dict[str, Any]) -> bool:
    return Proxy in map(type, args) or Proxy in map(type, _tensors((args, kwargs)))


def _address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided else id(tensor)


def _blank(value: Any) -> Any:
    return torch.zeros(value.shape, dtype=value.dtype, device=value.device) if isinstance(value, Proxy) else value


def _reads_only_metadata(operation: Operation, args: Any, kwargs: dict[str, Any]) -> bool:
    """True of `x.new_zeros(3)` and `weight.to(x)`, but not of `x.new_tensor(h)` or `torch.as_tensor([h])`."""
    if operation.kind == names.LIKE:
        return operation.name == "result_type" or not _has_proxy(args[1:], kwargs)
    return operation.kind == names.CONVERSION and not _has_proxy(args[:1], {})


def _can_hold(dtype: torch.dtype, kind: str) -> bool:
    return dtype.is_complex or (kind != "c" and (dtype.is_floating_point or kind != "f"))


def _check_narrow(operation: Operation, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Refuses to compute in narrow integers. As int32 they would not wrap around, nor would uint8 act as a mask."""
    operands = args[1:] if operation.kind == names.VIEW or operation.name == "to" else args
    for operand in _tensors((operands, kwargs)):
        if operand.dtype in NARROW:
            results = result if isinstance(result, (tuple, list)) else [result]
            if operation.name in ("__getitem__", "__setitem__") or any(part.dtype.kind == "i" for part in results):
                raise Untraceable(f"it computes in {operand.dtype}")


class Translator(TorchFunctionMode):
    """Receives each PyTorch operation in one run of `forward`, and has rnnx or PyTorch do it."""

    def __init__(self, crossing: Crossing) -> None:
        super().__init__()
        self._crossing = crossing
        self._done: list[tuple[Any, Any]] = []  # the arguments and the results of what PyTorch has done
        # PyTorch's temporaries into which a proxy tensor was written, by their memory and id, and what each has become.
        self._overwritten: dict[int, dict[int, Proxy]] = {}
        self._slices: dict[int, tuple[torch.Tensor, Any]] = {}  # by a result's id: what it was sliced from, and the key
        self._viewed: dict[int, Memory] = {}  # PyTorch's memory that a proxy views, as after `w.view_as(x)`
        self._complex: dict[int, tuple[torch.Tensor, Complex]] = {}  # PyTorch's complex tensors, by their id
        self._selections = Selections(self)
        self._records = torch.is_grad_enabled()
        self.in_function = False  # a user's autograd.Function, which records nothing itself

    def proxy(self, value: Any, memory: Memory | None = None) -> Any:
        if not isinstance(value, (Tensor, Complex)):
            return value
        return Proxy.of(value, self._crossing.torch_device, memory or Memory(self))

    def step_of(self, dtype: Any, value: Any) -> Any:
        """A proxy for a state or a step of an input. A cell may scale an image only if it is of uint8."""
        return self.proxy(value, Memory(self, dtype))

    def _view_of(self, base: torch.Tensor, value: Any) -> Any:
        if isinstance(base, Proxy):
            return self.proxy(value, base.memory)
        return self.proxy(value, self._viewed.setdefault(_address(base), Memory(self, base.dtype)))

    def _as_written(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not isinstance(value, Proxy) and _address(value) in self._overwritten:
            proxy = self._overwritten[_address(value)].get(id(value))
            if proxy is None:
                raise Untraceable("it reads a tensor after writing in place to another view of it")
            return proxy
        return value

    def stands_in(self, value: Any) -> bool:
        """Whether it is a proxy, or a temporary of PyTorch's into which one was written."""
        return isinstance(self._as_written(value), Proxy)

    def ours(self, value: Any) -> Any:
        """A tensor, a dtype or a device as rnnx has it."""
        value = self._as_written(value) if self._overwritten else value
        if type(value) is Proxy:
            if value.memory.owner is not self:
                raise Untraceable("it keeps a tensor from one step to the next, outside its state")
            if value.seen != value.memory.writes:
                raise Untraceable("it reads a tensor after writing in place to another view of it")
            return value.value
        if isinstance(value, torch.Tensor):
            return self._in_parts(value) if value.dtype.is_complex else self._crossing.enter(value)
        if isinstance(value, torch.dtype):
            if value not in _DTYPES:
                raise Untraceable(f"it computes in {value}")
            return _DTYPES[value]
        return value

    def _in_parts(self, tensor: torch.Tensor) -> Complex:
        if id(tensor) not in self._complex:
            with torch.set_grad_enabled(self._records):  # its first use may be under a no_grad of the cell's own
                self._complex[id(tensor)] = tensor, Complex(*map(self._crossing.enter, (tensor.real, tensor.imag)))
        return self._complex[id(tensor)][1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operation = kwargs or {}, names.operation(func)
        if operation.kind == names.ABOUT:
            return func(*args, **kwargs)
        if self._overwritten:
            args, kwargs = mapped(self._as_written, (args, kwargs))
        if func is functions.apply:
            return functions.translated(self, *args)
        if func is functions.check_linear:
            return functions.check_linear(Translator(self._crossing.spare()), *args)
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        draws = operation.kind == names.RANDOM and kwargs.get("training", True)
        is_composite = operation.equal is None and operation.in_python and composites.can_run(func)
        if is_composite and (draws or _has_proxy(args, kwargs)):
            with self:
                return composites.run(func, types, args, kwargs)
        if draws:
            with self._crossing.seeded():
                return self._by_rnnx(operation, args, kwargs)
        if operation.name == "__getitem__" and type(args[1]) is Proxy and args[1].dtype == torch.bool:
            return self._selections.read(*args)
        if operation.name == "__setitem__" and isinstance(args[2], Selection):
            return self._selections.write(*args)
        if not _has_proxy(args, kwargs):
            return self._by_torch(func, operation, args, kwargs)
        if operation.name == "requires_grad" and self.in_function:  # it asks whether to save for its backward
            return args[0].is_floating_point()
        if operation.name == "all" and len(args) == 1 and not kwargs and statistics.is_validating():
            return statistics.validated(self.ours(args[0]))
        if _reads_only_metadata(operation, args, kwargs):
            return self._by_torch(func, operation, *mapped(_blank, (args, kwargs)))
        if operation.kind == names.CONVERSION and isinstance(args[0], Proxy):
            return self._converted(func, args, kwargs)
        return self._by_rnnx(operation, args, kwargs)

    def _is_temporary(self, tensor: torch.Tensor) -> bool:
        """Whether its memory was first met as a result."""
        for arguments, results in self._done:
            for made, tensors in enumerate((arguments, results)):
                if _address(tensor) in map(_address, _tensors(tensors)):
                    return bool(made)
        return False

    def _check_writable(self, tensor: torch.Tensor) -> None:
        if not self._is_temporary(tensor):
            raise Untraceable(
                "it writes in place to a tensor that outlasts the step, such as a buffer or a batch norm's statistics"
            )

    def _by_torch(self, func: Any, operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        if operation.name == "register_hook":
            raise Untraceable("it registers a hook, which must see each step's gradient")
        in_place = operation.in_place or kwargs.get("inplace")
        for target in _tensors([args[0] if in_place else None, kwargs.get("out")]):
            self._check_writable(target)
            if _address(target) in map(_address, self._crossing.entered):
                raise Untraceable("it writes in place to a tensor that it has already used")
        result = func(*args, **kwargs)
        self._done.append(((args, kwargs), result))
        if operation.name == "__getitem__" and writes.is_basic(args[1]):
            self._slices[id(result)] = args[0], args[1]
        return result

    def _converted(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x, blanks = args[0], mapped(_blank, args)
        like = func(*blanks, **mapped(_blank, kwargs))
        if not isinstance(like, torch.Tensor):  # as from x.type()
            return like
        if like.device != x.device:
            raise Untraceable("it moves a tensor to another device")
        if like is blanks[0]:
            return x
        return self._by_rnnx(names.CAST, (x, like.dtype), {})

    def _by_rnnx(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        if operation.equal is None and operation.on_complex is None:
            raise Untraceable(f"it uses {operation.name}, which has no fused form")
        if any(type(given) in (tuple, list) and not given for given in (*args[1:], kwargs.get("dim"))):
            raise Untraceable(f"it gives {operation.name} an empty list of axes, which to PyTorch may mean all of them")
        in_place = kwargs.pop("inplace", False) or operation.in_place
        options = kwargs and mapped(self.ours, names.our_options(kwargs, self._crossing.torch_device))
        context.grad_enabled = torch.is_grad_enabled()  # the cell may have a no_grad of its own
        result = operation.applied(*mapped(self.ours, args), **options)
        _check_narrow(operation, args, kwargs, result)
        if in_place:
            written = self._write(args[0], result)
            return None if operation.name == "__setitem__" else written
        return self._returned(operation, args, result)

    def _returned(self, operation: Operation, args: Any, result: Any) -> Any:
        """The results as proxy tensors, which share an argument's memory where PyTorch's results would."""
        first: Any = args[0] if args else None
        if operation.name == "broadcast_tensors":
            return tuple(map(self._view_of, args, result))
        if operation.name == "einsum" and len(operands := list(_tensors(args))) == 1:  # which may only permute
            return self._view_of(operands[0], result)
        if operation.kind == names.RANDOM and isinstance(first, Proxy) and result is first.value:
            return first  # a dropout that does nothing returns its input
        if operation.name == "__getitem__" and writes.gathers(args[1]):
            return self.proxy(result, Memory(self, first.dtype))
        if operation.kind != names.VIEW:
            return mapped(self.proxy, result)
        views = mapped(functools.partial(self._view_of, first), result)
        if operation.name == "__getitem__" and writes.is_basic(args[1]):
            views.part_of = first, args[1]
        if operation.name == "detach" and first.part_of is None and first.is_floating_point():
            views.detached_from = first
        return views

    def _write(self, target: Any, value: Tensor | Complex) -> Proxy:
        if isinstance(target, Proxy):
            target.memory.may_have_graph |= torch.is_grad_enabled()
        may_have_graph = target.memory.may_have_graph if isinstance(target, Proxy) else target.requires_grad
        if self._records and may_have_graph and not (torch.is_grad_enabled() or self.in_function):
            raise Untraceable("it writes in place under no_grad")
        if value.shape != target.shape or not _can_hold(target.dtype, value.dtype.kind):
            raise Untraceable("it writes in place a result that does not fit")
        if target.memory in self._viewed.values() if isinstance(target, Proxy) else _address(target) in self._viewed:
            raise Untraceable("it writes in place to a constant that it has viewed in the shape of another tensor")
        value = names.CAST.applied(value, self.ours(target.dtype))
        if id(target) in self._slices:
            whole, key = self._slices[id(target)]
            whole = self._write(whole, names.WITH_ITEM.applied(self.ours(whole), key, value))
            part: Proxy = self._view_of(whole, value)
            part.part_of = whole, key
            self._overwritten[_address(target)][id(target)] = part
            return part
        if not isinstance(target, Proxy):
            self._check_writable(target)
            self._done.append(((), target))  # which keeps its id from being used again
            proxy: Proxy = self.proxy(value)
            self._overwritten[_address(target)] = {id(target): proxy}
            return proxy
        if target.part_of is None:
            target.memory.writes += 1
        else:
            whole, key = target.part_of
            self._write(whole, names.WITH_ITEM.applied(self.ours(whole), key, value))
        target.value, target.seen = value, target.memory.writes
        if (base := target.detached_from) is not None and base.seen == target.seen - 1:
            base.value, base.seen = writes.with_gradient_of(base.value, value), target.seen
        return target
