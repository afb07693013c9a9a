"""Where in a program a scan is. A step may be new at each call, so its site keeps what a module keeps for its cell."""

from __future__ import annotations

import functools
import gc
import threading
import types
from collections.abc import Iterator
from typing import Any

from rnnx._compiler.frontend.effect_cache import HasEffectCache, effect_cache
from rnnx._jit.auto_replay import cache_of
from rnnx._observe.libraries import is_tensor
from rnnx._observe.patterns import cell_contents, is_module
from rnnx.backends.thresholds import compiler as thresholds

_MAX_DEPTH = 4  # of functions, containers and objects, in one another
_used: set[Site] = set()  # since the last full collection of garbage


def _drop_guards(phase: str, info: dict[str, int]) -> None:
    """Guards hold what they look at, and a site is not a part of its model. So that a model can be collected, each full
    collection starts without them. Following a step again takes less time than such a collection."""
    while phase == "start" and info["generation"] == 2 and _used:
        effect_cache(_used.pop()).clear()


gc.callbacks.append(_drop_guards)


class _Sites(dict[Any, "Site"]):
    """Those of one module, or of one function that closes over none."""


class Site(HasEffectCache):
    """label    the step's name
    host_id  the id of the module that the step is or closes over
    """

    def __init__(self, label: str, host_id: int, framework: str | None) -> None:
        self.label, self.host_id, self._framework = label, host_id, framework
        self._thread = threading.local()

    def holder(self, base: type) -> Any:
        """This thread's empty module of that kind, in which a plain loop keeps what the step holds."""
        if not hasattr(self._thread, "holder"):
            self._thread.holder = type(self.label, (base,), {})()
        return self._thread.holder


def site_of(step: Any, framework: str | None) -> Site:
    bound: list[Any] = []
    while isinstance(step, (functools.partial, types.MethodType)):
        bound += [step.__self__] if isinstance(step, types.MethodType) else [*step.args, *step.keywords.values()]
        step = step.__func__ if isinstance(step, types.MethodType) else step.func
    if isinstance(step, types.FunctionType):
        code: Any = step.__code__
        label = step.__qualname__.replace(".<locals>", "")
        bound += map(cell_contents, step.__closure__ or ())
    else:
        code, label = type(step), type(step).__name__
        bound.append(step)
    host = next(filter(is_module, bound), code)
    sites, key = cache_of(host, _Sites), (None if host is code else code, framework)
    site = sites.get(key) or sites.setdefault(key, Site(label, id(host), framework))
    _used.add(site)
    return site


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*map(cell_contents, value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (type, types.ModuleType)):
        return []
    items = value if isinstance(value, (tuple, list, dict)) else getattr(value, "__dict__", ())
    if len(items) > thresholds.MAX_PATTERN_ITEMS:
        return []
    return list(items.values() if isinstance(items, dict) else items)


def held_by(step: Any, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """The modules and the tensors that a step closes over, or names as globals."""
    if is_module(step) or is_tensor(step):
        yield step
    elif depth:
        for part in _parts(step):
            yield from held_by(part, depth - 1)
