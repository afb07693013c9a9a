"""Forward hooks. A module keeps its own in a tuple, which is replaced and never changed, so recordings notice."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Hook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool

    def applied(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        result = (
            self.function(module, args, kwargs, output) if self.with_kwargs else self.function(module, args, output)
        )
        return output if result is None else result


class HasHooks(Protocol):
    _forward_hooks: tuple[Hook, ...]


class RemovableHandle:
    """`remove()` takes a hook off its module, and so does the end of a `with` block."""

    def __init__(self, module: HasHooks, hook: Hook) -> None:
        self._module, self._hook = weakref.ref(module), hook

    def remove(self) -> None:
        if (module := self._module()) is not None:
            module._forward_hooks = tuple(hook for hook in module._forward_hooks if hook is not self._hook)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __reduce__(self) -> Any:
        """A module may keep its handles. In a copy of it, they belong to the copy."""
        module = self._module()
        return (type(None), ()) if module is None else (RemovableHandle, (module, self._hook))
