"""A module that holds another and adds no level to its names, so that it can take the other's place in a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

_TABLES = ("_parameters", "_buffers")


class _Table(dict[str, Any]):
    """A wrapper's parameters or buffers. It lists only its own, but passes on a name that the module has.

    `torch.func.functional_call` and `torch.export` swap tensors through these tables.
    """

    def __init__(self, own: dict[str, Any], children: dict[str, Any], kind: str) -> None:
        super().__init__(own)
        self._children, self._kind = children, kind

    def _inner(self, name: Any) -> Any:
        table = getattr(self._children.get("module"), self._kind, ())
        return table if name in table else None

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._inner(name) is not None

    def __missing__(self, name: str) -> Any:
        return (self._inner(name) or {})[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if (inner := self._inner(name)) is None:
            super().__setitem__(name, value)
        else:
            inner[name] = value


class Wrapper(torch.nn.Module):
    module: Any

    def __init__(self) -> None:
        super().__init__()
        self._join_tables()
        self._register_state_dict_hook(Wrapper._save_under_own_keys)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(Wrapper._name_keys_as_given)  # type: ignore[no-untyped-call]

    def _join_tables(self) -> None:
        vars(self).update({kind: _Table(vars(self)[kind], self._modules, kind) for kind in _TABLES})

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {kind: dict(state[kind]) for kind in _TABLES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._join_tables()

    def named_modules(
        self, memo: set[torch.nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Module]]:
        """The module has this one's name. PyTorch names parameters and buffers by these names, in any parent too."""
        inner = f"{prefix}.module" if prefix else "module"
        for name, member in super().named_modules(memo, prefix, remove_duplicate):
            is_inside = f"{name}.".startswith(f"{inner}.")
            yield (prefix + name.removeprefix(inner)).removeprefix(".") if is_inside else name, member

    def __getattr__(self, name: str) -> Any:
        """The module's public attributes, such as `hidden_size`, are this one's too."""
        if name == "module" and name in self._modules:  # every call reads it several times
            return self._modules[name]
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """What is read from the module is written to it, or `layer.temperature = 0.5` would change nothing."""
        is_own = name.startswith("_") or name == "module" or name in vars(self) or hasattr(type(self), name)
        if not is_own and hasattr(self._modules.get("module"), name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def _save_under_own_keys(self, state_dict: Any, prefix: str, _: Any) -> None:
        inner = f"{prefix}module."
        for key in [key for key in state_dict if key.startswith(inner)]:
            state_dict[prefix + key.removeprefix(inner)] = state_dict.pop(key)
        # A submodule's version is looked up by its path, so it is kept under both: with fuse, and without.
        versions = getattr(state_dict, "_metadata", {})
        for path, version in list(versions.items()):
            if f"{path}.".startswith(inner):
                versions[(prefix + f"{path}.".removeprefix(inner))[:-1]] = version

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, False, *args)
        self._loads_under = prefix
        added = {*self._parameters, *self._buffers, *self._modules} - {"module"}  # to this one, after fuse
        names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        moved = {name: state_dict.pop(prefix + name) for name in names if name.partition(".")[0] not in added}
        state_dict.update({f"{prefix}module.{name}": value for name, value in moved.items()})

    def _name_keys_as_given(self, mismatch: Any) -> None:
        inner = f"{self._loads_under}module."
        for keys in mismatch:
            keys[:] = [self._loads_under + key.removeprefix(inner) if key.startswith(inner) else key for key in keys]
