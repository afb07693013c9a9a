"""What an operation does to the objects that it is given, where no instruction that is followed will show it.

Operators and statements are taken as the calls of special methods that they are. A call of Python code needs nothing
here, since that code is followed in its turn. Of compiled code, only what is listed is taken to be harmless.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import operator
import random
import re
import threading
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._core.guarded_shape import GuardedShape
from rnnx._observe import locations
from rnnx._observe.guards import BUFFERS, CONTAINERS, items_of
from rnnx._observe.libraries import Origin, is_pure, is_tensor, origin_of
from rnnx._observe.locations import ABSENT, Reporting, on_class
from rnnx._observe.observer import ATOMS, Observer
from rnnx.backends.runtime.interrupts import CompiledExit

Keywords = dict[str, Any]

_IMMUTABLE_CLASS = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_UNBOUND = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_BUFFERS = (*BUFFERS, array.array)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_SEEDED = (np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
# No method of these changes anything that a later call could see.
_STATELESS = (*ATOMS, *_LOCKS, *_VIEWS, tuple, frozenset, type, re.Pattern, re.Match, np.ufunc, BaseException)

_READERS = frozenset({
    "__iter__", "__reversed__", "__getitem__", "__contains__", "__copy__", "__deepcopy__", "__reduce_ex__",
    "__reduce__", "__repr__", "__str__", "__format__", "__eq__", "__ne__", "__add__", "__mul__", "keys", "values",
    "items", "get", "copy", "count", "index", "union", "intersection", "difference", "symmetric_difference",
    "isdisjoint", "issubset", "issuperset", "tolist", "tobytes", "decode",
})  # fmt: skip
_ARRAY_WRITERS = frozenset({
    "__setitem__", "fill", "put", "sort", "partition", "resize", "itemset", "setfield", "setflags", "byteswap",
})  # fmt: skip
_NUMPY_WRITERS = frozenset({"copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal", "at", "shuffle"})
_KEEP_REFERENCES = frozenset({"append", "appendleft", "insert", "add", "setdefault", "__setitem__", "__setattr__"})
_LOOK_AT_TYPES = (isinstance, issubclass, type, id, callable, super, functools.partial, weakref.ref)
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")  # as "{0.beta}"
# Functions that only call the special method of their first argument.
_SPECIAL: dict[Any, str] = {
    setattr: "__setattr__", delattr: "__delattr__", next: "__next__", operator.getitem: "__getitem__",
    operator.setitem: "__setitem__", operator.delitem: "__delitem__", operator.contains: "__contains__",
}  # fmt: skip


def _unproxied(value: Any) -> Any:
    return value.__repr__.__self__ if type(value) in weakref.ProxyTypes else value


def _read_class(observer: Observer, kind: type, name: str, all_bases: bool = False) -> Any:
    for base in kind.__mro__:
        if not base.__flags__ & _IMMUTABLE_CLASS and not observer.is_new(base):
            observer.read(locations.class_attribute(base, name))
        if name in base.__dict__ and not all_bases:
            return base.__dict__[name]
    return ABSENT


def _read_shape(observer: Observer, array: Any) -> None:
    if not observer.is_new(array):
        identity, name = (id(array), "shape"), observer.name_of(array)
        observer.read(locations.computed(identity, name, lambda: (array.shape, array.dtype)))


def _read_view(observer: Observer, view: Any) -> None:
    """Of a dict's keys, values or items. Making one guards its dict, so only one that is older needs this."""
    if not observer.is_new(view):
        observer.read(locations.computed(id(view), observer.name_of(view), functools.partial(tuple, view)))


def get_attribute(observer: Observer, owner: Any, name: str) -> None:
    owner = _unproxied(owner)
    kind = type(owner)
    if kind is super:
        _read_class(observer, owner.__self_class__, name, all_bases=True)
        return
    if isinstance(owner, type):
        _read_class(observer, owner, name)
        return
    if isinstance(owner, Tensor) and name in ("requires_grad", "dtype", "device"):
        observer.inspect_tensor(owner)
    if (is_tensor(owner) and hasattr(kind, name)) or (isinstance(owner, ATOMS) and not kind.__dictoffset__):
        return
    if isinstance(owner, np.ndarray) and not kind.__dictoffset__:
        _read_shape(observer, owner)  # a view's memory is guarded where it is used
        return
    location = None if observer.is_new(owner) else locations.attribute(owner, name)
    if name == "__dict__" and observer.is_new(owner):
        observer.note_new(locations.own_attributes(owner))
    if location is not None and name not in ("__dict__", "__class__"):
        if isinstance(owner, Reporting):
            observer.find(owner)
        if isinstance(owner, Reporting) and not isinstance(on_class(kind, name), types.MemberDescriptorType):
            observer.read_module_attribute(location)
        else:
            observer.read(location)
        if location.get() is not ABSENT:
            return
    fallback = on_class(kind, "__getattr__")
    if _read_class(observer, kind, name) is ABSENT and isinstance(fallback, _UNBOUND):  # as `__getattr__ = dict.get`
        call(observer, fallback, [owner, name], {})


def set_attribute(observer: Observer, owner: Any, name: str, value: Any = ABSENT, is_reported: bool = False) -> None:
    descriptor = on_class(type(owner), name)
    is_storage = isinstance(descriptor, (types.MemberDescriptorType, types.GetSetDescriptorType))
    if hasattr(type(descriptor), "__set__") and (not is_storage or is_tensor(owner)):
        return  # a property, which is followed or trusted
    location = None if observer.is_new(owner) else locations.attribute(owner, name)
    if location is not None and is_reported and not is_storage:
        observer.write_module_attribute(location, value)
    elif location is not None:
        observer.write(location, value, "sets the attribute")


def use(observer: Observer, value: Any, as_data: bool = False, seen: set[int] | None = None) -> None:
    """Code that is not followed gets `value`, and may read all that it holds, call it, or take items from it."""
    if isinstance(value, ATOMS):
        if isinstance(value, (float, np.floating)) and not as_data:
            observer.inspect_number()
        return
    if is_tensor(value):
        if not isinstance(value, Tensor) and observer.framework is None:
            observer.read_unguarded(f"it reads {observer.name_of(value)}, which is another library's tensor")
        return
    is_nested, seen = seen is not None, seen or set()
    if id(value) in seen:
        return
    seen.add(id(value))

    parts: Sequence[Any] = ()
    if isinstance(value, CONTAINERS):
        if is_nested and type(value).__module__.startswith("rnnx."):  # a parameter group, which has its own guards
            return
        if not observer.is_new(value):
            observer.read_contents(value, as_data)
        parts = items_of(value)
    elif isinstance(value, GuardedShape):  # which guards each size for itself, as it is looked at
        return
    elif isinstance(value, (tuple, frozenset, *_VIEWS, types.MappingProxyType)):
        if isinstance(value, _VIEWS):
            _read_view(observer, value)
        held: Any = value.values() if isinstance(value, types.MappingProxyType) else value
        parts = list(held)
    elif isinstance(value, _BUFFERS):
        if not observer.is_new(value):
            observer.read_contents(value, as_data)
    elif isinstance(value, types.SimpleNamespace):  # which is compared and printed by compiled code
        parts = [] if observer.is_new(value) else [vars(value)]
    elif isinstance(value, (types.FunctionType, Reporting)):
        observer.find(value)
    elif isinstance(value, Iterator):
        iterate(observer, value)
    elif isinstance(value, GENERATORS) and not observer.is_new(value):
        observer.mutate(value, "draws random numbers from")
    elif issubclass(type(value), (*_BOUND, types.MethodType, functools.partial)):  # a proxy's `__class__` may lie
        call(observer, value, [], {})
    for part in parts:
        use(observer, part, as_data, seen)


def iterate(observer: Observer, value: Any) -> None:
    """What is done with each item shows later."""
    if observer.is_new(value):
        return
    if isinstance(value, Iterator):
        observer.advance(value)
    elif isinstance(value, CONTAINERS):
        observer.read_contents(value)
    elif isinstance(value, (*_BUFFERS, *_VIEWS, types.MappingProxyType)):
        use(observer, value)


def measure(observer: Observer, value: Any) -> None:
    """Its length or its truth."""
    if isinstance(value, CONTAINERS):
        if not observer.is_new(value):
            base: Any = next(kind for kind in CONTAINERS if isinstance(value, kind))
            length = functools.partial(base.__len__, value)
            observer.read(locations.computed((id(value), len), observer.name_of(value), length))
    elif isinstance(value, (float, np.floating, *_BUFFERS, *_VIEWS)):
        use(observer, value)


def combine(observer: Observer, *operands: Any) -> None:
    """Arithmetic, a comparison or formatting."""
    observer.note_operator(operands)
    as_data = any(map(is_tensor, operands))
    for operand in operands:
        if not isinstance(operand, Iterator):
            use(observer, operand, as_data)


def update(observer: Observer, name: str, target: Any, other: Any) -> None:
    """An operator such as `+=`, which makes a new value unless its target can change."""
    observer.note_operator((target, other))
    if isinstance(target, (*CONTAINERS, *_BUFFERS)) and hasattr(type(target), name) and not observer.is_new(target):
        observer.mutate(target, "writes to" if isinstance(target, _BUFFERS) else "changes")
    else:
        combine(observer, target)
    use(observer, other, is_tensor(target))


def call_special(observer: Observer, owner: Any, name: str, *args: Any) -> None:
    owner = _unproxied(owner)
    method = on_class(type(owner), name)
    if method is not ABSENT:
        call(observer, method, [owner, *args], {})
    elif name == "__contains__":
        use(observer, owner)


def call(observer: Observer, function: Any, args: Sequence[Any], kwargs: Keywords) -> None:
    kind = type(function)
    if kind is CompiledExit:
        return
    observer.note_call(function, args, kwargs)
    if isinstance(function, (types.FunctionType, Reporting)):
        observer.find(function)
    if kind is types.FunctionType:
        if args and function.__qualname__ == "Module._call_impl":
            observer.call_foreign_module(args[0])
        if args and isinstance(args[0], random.SystemRandom) and function.__name__ != "__init__":
            observer.act("it draws random numbers from the system")
        if origin_of(function.__globals__) in (Origin.TRUSTED, Origin.SEALED):
            _call_function(observer, function, function.__globals__.get("__name__") or "", args, kwargs)
    elif kind is types.MethodType:
        call(observer, function.__func__, [function.__self__, *args], kwargs)
    elif isinstance(function, functools.partial) and kind.__call__ is functools.partial.__call__:
        if not observer.is_new(function.keywords):
            observer.read_contents(function.keywords)
        call(observer, function.func, [*function.args, *args], {**function.keywords, **kwargs})
    elif isinstance(function, _BOUND) and _is_method(function):
        _call_method(observer, function.__self__, function.__name__, args, kwargs)
    elif isinstance(function, _UNBOUND) and args:
        _call_method(observer, args[0], function.__name__, args[1:], kwargs)
    elif kind.__name__ in ("ScriptFunction", "ScriptMethod"):
        observer.act("it calls TorchScript")
    elif isinstance(function, type):
        _construct(observer, function, args, kwargs)
    elif isinstance(python_call := on_class(kind, "__call__"), types.FunctionType):
        call(observer, python_call, [function, *args], kwargs)
    elif isinstance(function, (weakref.ref, functools._lru_cache_wrapper)):
        return  # what it gives is guarded as it is read
    elif isinstance(function, (operator.attrgetter, operator.itemgetter, operator.methodcaller)):
        _call_getter(observer, function, args)
    elif args and isinstance(args[0], GENERATORS):  # a method that Cython compiled
        _call_method(observer, args[0], getattr(function, "__name__", ""), args[1:], kwargs)
    else:
        owner = getattr(function, "__self__", None)
        holder = owner if isinstance(owner, type) else kind if isinstance(function, np.ufunc) else function
        _call_function(observer, function, getattr(holder, "__module__", None) or kind.__module__, args, kwargs)


def _is_method(function: Any) -> bool:
    """A function that pybind11 made is bound to an object too, but names its module."""
    is_bound = not isinstance(function.__self__, (types.ModuleType, type, type(None)))
    return is_bound and getattr(function, "__module__", None) is None


def _call_getter(observer: Observer, getter: Any, args: Sequence[Any]) -> None:
    if isinstance(getter, operator.methodcaller):
        observer.act("it calls a method through operator.methodcaller")
        return
    for key in getter.__reduce__()[1] if args else ():
        if isinstance(getter, operator.itemgetter):
            call_special(observer, args[0], "__getitem__", key)
        elif "." in key:
            observer.read_unguarded(f"it reads {key} through operator.attrgetter")
        else:
            get_attribute(observer, args[0], key)


def _construct(observer: Observer, kind: type, args: Sequence[Any], kwargs: Keywords) -> None:
    python = [part for name in ("__init__", "__new__") if isinstance(part := getattr(kind, name), types.FunctionType)]
    if python and origin_of(python[0].__globals__) in (Origin.USER, Origin.LIBRARY):
        return
    if not python and not issubclass(kind, BaseException):
        compiled = next(base for base in kind.__mro__ if "__init__" in vars(base) or "__new__" in vars(base))
        _call_function(observer, compiled, compiled.__module__, args, kwargs)
    elif python and not issubclass(kind, tuple):
        _call_function(observer, kind, python[0].__globals__.get("__name__") or "", args, kwargs)


def _call_function(observer: Observer, function: Any, module: str, args: Sequence[Any], kwargs: Keywords) -> None:
    """Compiled or trusted."""
    name, package = getattr(function, "__name__", type(function).__name__), module.partition(".")[0]
    if any(function is known for known in _LOOK_AT_TYPES):
        return
    if isinstance(function, types.BuiltinFunctionType) and args:
        if function in (getattr, hasattr) and len(args) > 1:
            return get_attribute(observer, args[0], args[1])
        if function is vars:
            return get_attribute(observer, args[0], "__dict__")
        if function is len:
            return (_read_shape if isinstance(args[0], np.ndarray) else measure)(observer, args[0])
        if function in _SPECIAL:
            return call_special(observer, args[0], _SPECIAL[function], *args[1:])
        if package == "_operator" and f"__{name}__" in vars(np.ndarray) and name.startswith("i") and len(args) == 2:
            return update(observer, f"__{name}__", *args)

    if function is np.random.default_rng or (isinstance(function, type) and issubclass(function, _SEEDED)):
        if all(seed is None for seed in (*args, *kwargs.values())):
            observer.act("it makes a random generator without a seed")
    elif module.startswith("numpy.random") and not isinstance(function, type):
        observer.mutate(np.random.mtrand._rand, "draws random numbers from")
    elif package == "numpy":
        outputs = args[function.nin :] if isinstance(function, np.ufunc) else args[: name in _NUMPY_WRITERS]
        _write_arrays(observer, [*outputs, kwargs.get("out")])
    if not is_pure(module, name, observer.framework):
        observer.act(f"it calls {name if package == 'builtins' else f'{package}.{name}'}")
    as_data = package in ("rnnx", observer.framework)
    for value in (*args, *kwargs.values()):
        use(observer, value, as_data)


def _write_arrays(observer: Observer, targets: Sequence[Any]) -> None:
    for target in targets:
        if isinstance(target, tuple):
            _write_arrays(observer, target)
        elif isinstance(target, (np.ndarray, list)) and not observer.is_new(target):
            observer.mutate(target, "writes to")


def _call_method(observer: Observer, owner: Any, name: str, args: Sequence[Any], kwargs: Keywords) -> None:
    """One that is compiled."""
    if name == "__getattribute__" and args:
        return get_attribute(observer, owner, args[0])
    if name in ("__setattr__", "__delattr__"):
        return set_attribute(observer, owner, *args)
    if name == "seed" and isinstance(owner, GENERATORS) and all(seed is None for seed in (*args, *kwargs.values())):
        observer.act("it makes a random generator without a seed")
    if name in ("format", "format_map") and isinstance(owner, str) and _FIELD_WITH_ATTRIBUTE.search(owner):
        observer.read_unguarded("it reads an attribute through str.format")
    _write_arrays(observer, [kwargs.get("out"), *args[: name in ("at", "shuffle")]])

    if is_tensor(owner):
        use(observer, owner)
    elif isinstance(owner, _STATELESS) or observer.is_new(owner):
        if isinstance(owner, (*CONTAINERS, tuple)) and name in ("count", "index", "sort", "__contains__"):
            use(observer, owner)
        elif isinstance(owner, collections.defaultdict) and name == "__getitem__":
            _note_default(observer, owner, args[0])
    elif isinstance(owner, CONTAINERS):
        _call_container_method(observer, owner, name, args)
    elif isinstance(owner, _BUFFERS):
        _call_buffer_method(observer, owner, name, args)
    else:
        _call_other_method(observer, owner, name)

    if name not in _KEEP_REFERENCES or isinstance(owner, _BUFFERS):
        for value in (*args, *kwargs.values()):
            use(observer, value, is_tensor(owner))


def _note_default(observer: Observer, owner: collections.defaultdict[Any, Any], key: Any) -> None:
    """A container that a new defaultdict is about to make is new too."""
    if key not in owner and owner.default_factory in CONTAINERS:
        observer.after_instruction.append(lambda: observer.note_new(dict.get(owner, key)))


def _call_container_method(observer: Observer, owner: Any, method: str, args: Sequence[Any]) -> None:
    name = observer.name_of(owner)
    if method in ("__len__", "__bool__"):
        return measure(observer, owner)

    if isinstance(owner, dict) and args and method not in ("update", "move_to_end", "__eq__", "__ior__"):
        location = locations.entry(owner, args[0], args[0] if isinstance(args[0], str) else name)
        named = location._replace(name=name)
        if method in ("__setitem__", "__delitem__", "pop"):
            return observer.write(named, args[1] if method == "__setitem__" else ABSENT, "changes")
        if method == "__contains__" and location.get() is not ABSENT:
            return observer.read_key(location)
        if observer.read(location) is ABSENT:
            if method == "setdefault":
                observer.write(named, args[1] if len(args) > 1 else None, "changes")
            elif method == "__getitem__" and isinstance(owner, collections.defaultdict):
                observer.mutate(owner, "changes")
        return None
    if isinstance(owner, list) and args and type(args[0]) is int and method in ("__getitem__", "__setitem__"):
        location = locations.element(owner, args[0], name)
        if method == "__getitem__":
            observer.read(location)
            return None
        return observer.write(location, args[1], "changes")
    if isinstance(owner, set) and len(args) == 1 and method in ("__contains__", "add", "discard"):
        location = locations.membership(owner, args[0], name)
        if method == "__contains__":
            observer.read(location)
            return None
        return observer.write(location, method == "add", "changes")

    if method in _READERS:
        return observer.read_contents(owner)
    return observer.mutate(owner, "changes", tuple(args) if method == "append" else ())


def _call_buffer_method(observer: Observer, owner: Any, method: str, args: Sequence[Any]) -> None:
    if method in _ARRAY_WRITERS or not (isinstance(owner, np.ndarray) or method in _READERS):
        observer.mutate(owner, "writes to")
    elif method == "__getitem__" and type(owner) is np.ndarray and owner.ndim and type(args[0]) in (int, slice):
        # Only that part of a large array has to stay as it is.
        part = owner[args[0]] if type(args[0]) is slice else owner[args[0], ...]
        observer.name_as(part, owner)
        observer.read_contents(part)
    elif method != "__len__":
        observer.read_contents(owner)


def _call_other_method(observer: Observer, owner: Any, method: str) -> None:
    name = observer.name_of(owner)
    if isinstance(owner, GENERATORS):
        observer.mutate(owner, "draws random numbers from")
    elif isinstance(owner, Iterator) and method in ("__next__", "send"):
        iterate(observer, owner)
    elif isinstance(owner, contextvars.ContextVar) and method == "get":
        observer.read(locations.computed(id(owner), owner.name, functools.partial(owner.get, ABSENT)))
    elif isinstance(owner, types.MappingProxyType):
        observer.read(locations.computed(id(owner), name, lambda: tuple(owner.items())))
    elif method in ("__reduce_ex__", "__reduce__", "__getstate__") and type(owner).__dictoffset__:  # as `copy` calls
        observer.read_contents(locations.own_attributes(owner))
    elif method not in ("__init__", "__repr__", "__hash__", "__eq__", "__dir__", "__get__") and not is_pure(
        "" if type(owner).__module__ in ("builtins", "numpy") else type(owner).__module__, method, observer.framework
    ):
        observer.act(f"it calls {method} of {name}")
