"""Modules that hold other modules in order or by name, or that hold parameters."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

from rnnx._core import Tensor
from rnnx._core.frames import is_ours
from rnnx._observe.patterns import is_module
from rnnx.nn._module.chain import Chain, HookedChain
from rnnx.nn._module.member import Member
from rnnx.nn._module.module import Module
from rnnx.nn._module.parameter import Parameter


def _check_module(holder: Module, module: object) -> None:
    if isinstance(module, Module):
        return
    if is_module(module):
        raise TypeError(
            f"{type(holder).__name__} holds rnnx's modules; got {type(module).__name__}, which is PyTorch's. "
            "rnnx.interop.from_torch copies a built-in layer. A fused cell can only be a part of a PyTorch model."
        )
    raise TypeError(
        f"{type(holder).__name__} holds modules; got {type(module).__name__}. Pass an instance, as in nn.Tanh(), "
        "and unpack a list with *."
    )


class Numbered(Module):
    """A module whose members are named 0, 1, ..."""

    def _members(self) -> list[Module]:
        return [child for name, child in self._children() if name.isdecimal()]

    def _put(self, index: int, module: Module) -> None:
        _check_module(self, module)
        setattr(self, str(index), module)

    def _extend(self, modules: Iterable[Module]) -> None:
        for index, module in enumerate(list(modules), len(self)):
            self._put(index, module)

    def __len__(self) -> int:
        return len(self._members())

    def __iter__(self) -> Iterator[Module]:
        return iter(self._members())

    def __getitem__(self, index: Any) -> Any:
        return self._members()[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._put(range(len(self))[index], module)


class ModuleList(Numbered):
    """A list whose modules belong to the module that holds it.

    Args:
        modules: The first members. They are named 0, 1 and so on.

    Example:
        ```python
        from rnnx import nn

        layers = nn.ModuleList([nn.GRU(3, 8)]).append(nn.GRU(8, 8))
        assert len(layers) == 2 and "1.weight_ih_l0" in layers.state_dict()
        ```
    """

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._extend(modules)

    def append(self, module: Module) -> ModuleList:
        """Adds a module at the end, and returns the list."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> ModuleList:
        """Adds several modules at the end, and returns the list."""
        self._extend(modules)
        return self


class Sequential(Numbered):
    """Calls its modules in turn. To run cells or recurrent layers, use a `Sequencer`.

    Args:
        *modules: The members, each of which is given the result of the one before.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        head = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
        assert head(rnnx.randn(4, 8)).shape == (4, 2)
        ```
    """

    def __init__(self, *modules: Module) -> None:
        self._extend(modules)

    def forward(self, x: Any) -> Any:
        """Passes x through each member in turn."""
        for module in self:
            if isinstance(x, tuple) and x and isinstance(x[0], Tensor):
                self._refuse_state(module)
            x = module(x)
        return x

    def _as_member(self) -> Member:
        if self._has_own_forward():
            return super()._as_member()
        return HookedChain(self, self._members()) if self._forward_hooks else Chain(self._members())

    def _refuse_state(self, taker: Module) -> None:
        """Only a module of the user's own can know what to do with a recurrent one's pair."""
        recurrent = [module for _, module in self._named_modules() if module._is_recurrent]
        if recurrent and is_ours(type(taker).forward) and not isinstance(taker, Sequential):
            raise TypeError(
                f"{type(recurrent[0]).__name__} returns its state too, which a Sequential cannot pass on to "
                f"{type(taker).__name__}. Use nn.Sequencer with the same members, as in y, state = model(x)."
            )


class ModuleDict(Module):
    """A dict whose modules belong to the module that holds it. It keeps their order.

    Args:
        modules: A dict of modules, or (key, module) pairs. A key is a string without a dot, and is not one of the
            class's attributes.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        heads = nn.ModuleDict({"tags": nn.Linear(8, 5), "words": nn.Linear(8, 100)})
        assert heads["tags"](rnnx.randn(4, 8)).shape == (4, 5)
        ```
    """

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})

    def _by_key(self) -> dict[str, Module]:
        return dict(self._children())

    def __setitem__(self, key: str, module: Module) -> None:
        if not isinstance(key, str):
            raise TypeError(f"A ModuleDict's keys are strings; got {key!r}.")
        if not key or "." in key or (hasattr(self, key) and key not in self):
            raise KeyError(f"A ModuleDict's key is a name with no dot, and not one of its attributes; got {key!r}.")
        _check_module(self, module)
        setattr(self, key, module)

    def __getitem__(self, key: str) -> Any:
        return self._by_key()[key]

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __len__(self) -> int:
        return len(self._by_key())

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_key())

    def __contains__(self, key: object) -> bool:
        return key in self._by_key()

    def keys(self) -> KeysView[str]:
        """The keys, in order."""
        return self._by_key().keys()

    def values(self) -> ValuesView[Module]:
        """The modules, in order."""
        return self._by_key().values()

    def items(self) -> ItemsView[str, Module]:
        """The (key, module) pairs, in order."""
        return self._by_key().items()

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Adds or replaces modules, from a dict or from (key, module) pairs."""
        for key, module in dict(modules).items():
            self[key] = module

    def pop(self, key: str) -> Any:
        """Removes the module under `key`, and returns it."""
        module = self[key]
        delattr(self, key)
        return module

    def clear(self) -> None:
        """Removes every module."""
        for key in self:
            self.pop(key)


class ParameterList(Module):
    """A list whose parameters belong to the module that holds it. Any other tensor or array becomes one.

    Args:
        values: The first parameters. They are named 0, 1 and so on.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        scales = nn.ParameterList([rnnx.ones(8), rnnx.ones(4)])
        assert [scale.shape for scale in scales.parameters()] == [(8,), (4,)]
        ```
    """

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        self.extend(() if values is None else values)

    def _items(self) -> list[Parameter]:
        return [parameter for name, parameter in self._own_parameters() if name.isdecimal()]

    def _put(self, index: int, value: Any) -> None:
        if isinstance(value, Module):
            raise TypeError(f"ParameterList holds tensors; got {type(value).__name__}. Use an nn.ModuleList.")
        setattr(self, str(index), value if isinstance(value, Parameter) else Parameter(value))

    def _settings(self) -> str:
        return self._shown(*(parameter.shape for parameter in self))

    def append(self, value: Any) -> ParameterList:
        """Adds a parameter at the end, and returns the list."""
        return self.extend([value])

    def extend(self, values: Iterable[Any]) -> ParameterList:
        """Adds several parameters at the end, and returns the list."""
        if isinstance(values, Tensor):
            raise TypeError("ParameterList takes a list of tensors; got a single one. Put it in brackets.")
        for index, value in enumerate(list(values), len(self)):
            self._put(index, value)
        return self

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._items())

    def __getitem__(self, index: Any) -> Any:
        return ParameterList(self._items()[index]) if isinstance(index, slice) else self._items()[index]

    def __setitem__(self, index: int, value: Any) -> None:
        self._put(range(len(self))[index], value)
