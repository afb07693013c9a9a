"""The base of all modules."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from numpy.typing import DTypeLike, NDArray

from rnnx._compiler.frontend.effect_cache import HasEffectCache
from rnnx._core import Tensor
from rnnx._core.context import changes, context, setting, side_effect
from rnnx._core.convert import as_tensor, detached, host_array
from rnnx._core.frames import is_ours
from rnnx._core.transfer import destination
from rnnx._engine import dispatch
from rnnx._jit.attributes import Watched
from rnnx._jit.auto_replay import ModuleReplayer, cache_of, is_small, release
from rnnx._ops.writes import note_buffer
from rnnx.backends.registry import DeviceSpec
from rnnx.backends.runtime import recording
from rnnx.nn._module.copies import Arguments, deep_copy
from rnnx.nn._module.hooks import Hook, RemovableHandle
from rnnx.nn._module.keys import prefix_advice
from rnnx.nn._module.member import Member, Plain
from rnnx.nn._module.parameter import Parameter

M = TypeVar("M", bound="Module")
T = TypeVar("T")


class _Visits(threading.local):
    modules: tuple[Module, ...] = ()  # whose members are being called, since a member may refer back to one


_visits = _Visits()


def _each_once(named: Iterable[tuple[str, T]]) -> Iterator[tuple[str, T]]:
    seen = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Watched, HasEffectCache):
    """The base of every layer and model. Parameters and modules that are set as attributes belong to it.

    Subclass it, write `forward`, and call the instance.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        class Classifier(nn.Module):
            def __init__(self):
                super().__init__()
                self.gru, self.head = nn.GRU(3, 8), nn.Linear(8, 2)

            def forward(self, x):
                _, h = self.gru(x)
                return self.head(h[-1])

        model = Classifier()
        assert model(rnnx.randn(10, 4, 3)).shape == (4, 2) and "head.bias" in model.state_dict()
        ```
    """

    training = True
    _buffers: Mapping[str, bool] = {}  # whether each is saved
    _arguments: Arguments | None = None  # only of a class whose constructor is the user's own
    _forward_hooks: tuple[Hook, ...] = ()
    _is_recurrent = False  # it runs over steps, and may have a state
    _needs_features = False  # it works along the last axis, so a Sequencer must give it more than the rows' axis

    def __new__(cls: type[M], *args: Any, **kwargs: Any) -> M:
        module = super().__new__(cls)
        if cls._has_own_constructor():
            vars(module)["_arguments"] = Arguments(args, kwargs)
        return module

    @classmethod
    def _has_own_constructor(cls) -> bool:
        return cls.__init__ is not object.__init__ and not is_ours(cls.__init__)

    def _initialise(self) -> None:
        """Draws a built-in module's own parameters."""

    def _parts_held(self) -> list[Any]:
        return [*(module for _, module in self._named_modules()), *self.parameters()]

    def __getstate__(self) -> dict[str, Any]:
        arguments = self._arguments
        kept = arguments is not None and arguments.can_be_pickled(self._parts_held())
        return {**vars(self), "_arguments": arguments if kept else None}

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        vars(self).update(attributes or {})
        for name, value in (slots or {}).items():
            setattr(self, name, value)
        for name in self._buffers:
            if vars(self).get(name) is not None:
                note_buffer(vars(self)[name])

    def _state_to_copy(self) -> Any:
        state = self.__getstate__()  # which a user's class may have replaced
        return {**state, "_arguments": self._arguments} if isinstance(state, dict) and "_arguments" in state else state

    __deepcopy__ = deep_copy

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call computes. A subclass defines it. Call the module itself, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward_hooks:
            return self._through_hooks(self.forward, *args, **kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each `forward`. A result other than None replaces the output.

        A hook on a cell, or on a module inside one, sees every step, so that cell runs step by step.

        Args:
            hook: The function.
            prepend: Whether it runs before the hooks that are already there.
            with_kwargs: Whether it is called as `hook(module, args, kwargs, output)`.

        Returns:
            A handle, whose `remove()` takes the hook off.

        Example:
            ```python
            import rnnx
            from rnnx import nn

            layer, shapes = nn.Linear(3, 8), []
            handle = layer.register_forward_hook(lambda module, args, output: shapes.append(output.shape))
            layer(rnnx.ones(4, 3))
            handle.remove()
            assert shapes == [(4, 8)]
            ```
        """
        if not callable(hook):
            raise TypeError(f"A forward hook is a function of (module, args, output); got {hook!r}.")
        entry, others = Hook(hook, with_kwargs), self._forward_hooks
        self._forward_hooks = (entry, *others) if prepend else (*others, entry)
        return RemovableHandle(self, entry)

    def _through_hooks(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hooks = self._forward_hooks
        if hooks:
            side_effect(f"a forward hook on {type(self).__name__} must see every step")
            recording.refuse(f"a forward hook on {type(self).__name__} must see every call")
        output = forward(*args, **kwargs)
        for hook in hooks:
            with setting(context, "in_hook", True):
                output = hook.applied(self, args, kwargs, output)
        return output

    def _has_own_forward(self) -> bool:
        return not (is_ours(type(self).__call__) and is_ours(type(self).forward)) or "forward" in vars(self)

    def _is_unchanged(self) -> bool:
        """Whether a call runs only the built-in `forward`, which the engine may therefore replace."""
        return not (self._forward_hooks or self._has_own_forward())

    def _as_member(self) -> Member:
        """What runs this module over time in a Sequencer."""
        return Plain(self)

    def _hides_python(self) -> bool:
        for _, module in self._named_modules():
            functions = [value for value in vars(module).values() if callable(value) and not isinstance(value, Module)]
            if not (type(module).__module__.startswith("rnnx.") and module._is_unchanged()):
                return True
            if not all(is_ours(function) or is_ours(type(function).__call__) for function in functions):
                return True
        return False

    def _takes_context(self) -> bool:
        return False

    def _keeps_rows_apart(self) -> bool:
        """Whether a row's result is the same whichever other rows there are, and wherever it stands among them."""
        return self._is_unchanged() and all(child._keeps_rows_apart() for _, child in self._children())

    def _call_or_replay(self, method: Callable[..., Any], x: Any, *arguments: Any) -> Any:
        """`method(x, *arguments)`. A small call that comes again is replayed, whatever its sizes and masks."""
        replayer, options = cache_of(self, ModuleReplayer), dispatch.options
        if replayer.hid_python_at is changes.last or options.recompute or not options.fuse or not is_small(x):
            return method(x, *arguments)
        return replayer.call(method.__name__, method, (x, *arguments))

    def __setattr__(self, name: str, value: Any) -> None:
        before = vars(self).get(name)
        if isinstance(before, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and would stop learning as a {type(value).__name__}. "
                f"Assign an nn.Parameter, or write to it with {name}.copy_(value)."
            )
        if name in self._buffers and value is not None:
            value = as_tensor(value, before)
            note_buffer(value)
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Adds a tensor that moves with the module, but is not learnt.

        Args:
            name: The attribute that holds it.
            tensor: A tensor, an array or None.
            persistent: Whether it is in `state_dict`, and so is saved.
        """
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    def _children(self) -> list[tuple[str, Module]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Module)]

    def _named_modules(self, prefix: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module]]:
        """This module and all under it, each with the prefix of its names. A shared one comes once for each name."""
        yield prefix, self
        for name, child in self._children():
            if child is not self and child not in above:
                yield from child._named_modules(f"{prefix}{name}.", (*above, self))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules that are its attributes. A shared one comes once, under its first name."""
        return _each_once(self._children())

    def children(self) -> Iterator[Module]:
        """The modules that are its attributes, each once."""
        return (child for _, child in _each_once(self._children()))

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """This module and all under it, depth first. A shared one comes once, under its first name."""
        return _each_once((name[:-1], module) for name, module in self._named_modules(prefix and f"{prefix}."))

    def modules(self) -> Iterator[Module]:
        """This module and all under it, depth first, each once."""
        return (module for _, module in _each_once(self._named_modules()))

    def apply(self: M, fn: Callable[[Module], object]) -> M:
        """Call `fn` on every module under this one, members before their holders, and last on this one."""
        self._visit_members(lambda child: Module.apply(child, fn))
        fn(self)
        return self

    def _held_buffers(self) -> Iterator[Tensor]:
        held = ((name, getattr(module, name)) for _, module in self._named_modules() for name in module._buffers)
        return (tensor for _, tensor in _each_once(held) if tensor is not None)

    def buffers(self) -> Iterator[Tensor]:
        """Those of `register_buffer`, here and in all the modules under this one."""
        for buffer in self._held_buffers():
            note_buffer(buffer)  # since a class's own __setstate__, or a replay, may have put it there
            yield buffer

    def _own_parameters(self) -> list[tuple[str, Parameter]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Parameter)]

    def _saved_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for prefix, module in self._named_modules():
            buffers = [(name, getattr(module, name)) for name, saved in module._buffers.items() if saved]
            tensors.update((prefix + name, t) for name, t in (*module._own_parameters(), *buffers) if t is not None)
        return tensors

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """`parameters`, each with its dotted name. A tied one comes once, under its first name."""
        modules = self._named_modules()
        return _each_once((prefix + name, p) for prefix, module in modules for name, p in module._own_parameters())

    def parameters(self) -> Iterator[Parameter]:
        """The parameters of this module and of all under it. A tied one comes once."""
        return (parameter for _, parameter in self.named_parameters())

    def _any_parameter(self) -> Parameter | None:
        """Any parameter, which shows the module's device and precision."""
        for value in vars(self).values():
            if isinstance(value, Parameter):
                return value
        return next(self.parameters(), None)

    def _input(self, x: Any) -> Tensor:
        """x as a tensor. An array takes the device and the precision of the parameters."""
        return x if isinstance(x, Tensor) else as_tensor(x, self._any_parameter())

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """NumPy copies of the parameters and buffers. A tied parameter is there under each of its names."""
        return {name: tensor.numpy() for name, tensor in self._saved_tensors().items()}

    def _checked_state(self, state: Mapping[str, Any], strict: bool) -> tuple[list[tuple[Tensor, Any]], Mismatch]:
        own = self._saved_tensors()
        mismatch = Mismatch([name for name in own if name not in state], [name for name in state if name not in own])
        values = {name: host_array(detached(state[name])) for name in own if name in state}
        problems = [
            f"{name} has shape {value.shape}, not {own[name].shape}"
            for name, value in values.items()
            if value.shape != own[name].shape
        ]
        if strict:
            kinds = zip(("missing", "unexpected"), mismatch, strict=True)
            problems += [f"{kind}: {', '.join(map(str, names))}" for kind, names in kinds if names]
        advice = prefix_advice(*mismatch)
        if problems:
            raise ValueError(
                f"The weights do not fit this {type(self).__name__}, which is unchanged: {'; '.join(problems)}. "
                f"{advice or 'Build the model with the layers and sizes that they came from.'}"
            )
        if advice:
            warnings.warn(f"{len(mismatch.missing_keys)} weights were not loaded. {advice}", stacklevel=3)
        return [(own[name], value) for name, value in values.items()], mismatch

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Mismatch:
        """Copies values into the parameters and buffers, all or nothing.

        Args:
            state: Anything array-like by name, such as a `state_dict` of rnnx's or of PyTorch's.
            strict: Whether the names must be exactly this module's. The shapes must fit either way.

        Returns:
            A named tuple of `missing_keys` and `unexpected_keys`.

        Example:
            ```python
            import rnnx
            from rnnx import nn

            trained, fresh = nn.GRU(3, 8), nn.GRU(3, 8)
            fresh.load_state_dict(trained.state_dict())
            assert rnnx.allclose(fresh.weight_hh_l0, trained.weight_hh_l0)
            ```
        """
        pairs, mismatch = self._checked_state(state, strict)
        for tensor, value in pairs:
            tensor.copy_(value)
        return mismatch

    def _visit_members(self, visit: Callable[[Module], object]) -> None:
        """Visits each child once, but none that is already being visited. Recursive methods like `train` use it."""
        with setting(_visits, "modules", (*_visits.modules, self)):
            for _, child in _each_once(self._children()):
                if not any(child is module for module in _visits.modules):
                    visit(child)

    def train(self: M, mode: bool = True) -> M:
        """Sets training mode, or eval mode if `mode` is False, here and in every member. Returns the module."""
        self.training = bool(mode)
        self._visit_members(lambda child: child.train(mode))
        return self

    def eval(self: M) -> M:
        """`train(False)`: turns dropout off, and has `BatchNorm1d` use its running averages. Returns the module."""
        return self.train(False)

    def zero_grad(self) -> None:
        """Set every gradient to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def requires_grad_(self: M, requires_grad: bool = True) -> M:
        """Has every parameter learn, or with False freezes them all. Returns the module."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def to(self: M, device: DeviceSpec | DTypeLike = None, dtype: DTypeLike | None = None) -> M:
        """Moves the module in place, and returns it. Parameters stay the same objects, so ties and optimisers hold.

        Args:
            device: A device or its name, such as "cuda". A dtype may stand here too. None keeps the device.
            dtype: The new dtype of the parameters and buffers that are floats. None keeps theirs.
        """
        target, kind = destination(device, dtype)
        modules = [module for _, module in self._named_modules()]
        tensors = [*self.parameters(), *self._held_buffers()]
        before = [tensor._array for tensor in tensors]
        moved = [tensor.detach().to(target, kind if tensor.dtype.kind == "f" else None) for tensor in tensors]
        for tensor, new in zip(tensors, moved, strict=True):
            if new._array is not tensor._array:
                recording.refuse("it moves a module")
                changes.note()
                gradient, learns = tensor.grad, tensor.requires_grad
                tensor._array.storage.touch()  # a graph that used the old memory would give it a foreign gradient
                tensor._become(new._array)
                tensor.requires_grad_(learns).grad = None if gradient is None else gradient.to(target, kind)
        if any(new._array is not old for new, old in zip(moved, before, strict=True)):
            for module in modules:
                release(module)
        return self

    def _settings(self) -> str:
        """What `repr` shows between the brackets."""
        return "" if self._arguments is None else str(self._arguments)

    def _shown(self, *values: object, **defaults: object) -> str:
        """The values, then the attributes that differ from their defaults."""
        changed = {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}
        options = [f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in changed.items()]
        return ", ".join([*map(repr, values), *options])

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._children()]
        if not lines:
            return f"{type(self).__name__}({self._settings()})"
        body = "\n".join(filter(None, [self._settings(), *lines])).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"
