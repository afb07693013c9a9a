"""What is told of the user's code as it runs, and how objects that it made are told from those that outlast it."""

from __future__ import annotations

import gc
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rnnx._core import Tensor
from rnnx._observe import locations
from rnnx._observe.guards import CONTAINERS, Guards
from rnnx._observe.journal import Journal
from rnnx._observe.libraries import Origin, is_tensor, origin_of
from rnnx._observe.locations import Location
from rnnx.backends.runtime.recording import Refusal

ATOMS = (type(None), int, float, complex, str, bytes, range, slice, type(...), np.generic, np.dtype)
_ONLY_REFERRER = 3  # an object's count, with `get_referents`'s list and `map`, if one other object refers to it
_MAX_PARTS = 10_000  # of a new object that are looked at


class Observer:
    """Each method is called just before the thing is done. This base guards every read, and notes every effect.

    guards      hold while all that was read is as it was
    journal     the stores to attributes, items and variables, which can be taken back
    effect      the first thing done that is neither
    unguarded   the first thing read that no guard can cheaply look at
    """

    framework: str | None = None  # another library whose operations are checked elsewhere

    def __init__(self) -> None:
        self.guards, self.journal = Guards(), Journal()
        self.effect: Refusal | None = None
        self.unguarded: Refusal | None = None
        self.line: tuple[types.CodeType, int] | None = None  # the user's latest line
        self.is_storing = False  # inside PyTorch's `Module.__setattr__`, which looks at what it is about to replace
        self.after_instruction: list[Callable[[], None]] = []  # each is called once, before the next one
        self._new: set[int] = set()  # an id that is used again is a newer object's, so they need not be kept alive
        self._names: dict[int, str] = {}

    def note_new(self, value: Any) -> None:
        """And whatever only it refers to, such as the lists in a deep copy."""
        self._new.add(id(value))
        waiting, budget = [value], _MAX_PARTS
        while waiting and budget > 0:
            holder = waiting.pop()
            if isinstance(holder, ATOMS) or is_tensor(holder) or isinstance(holder, (type, types.FunctionType)):
                continue
            parts = [holder.base] if isinstance(holder, np.ndarray) else gc.get_referents(holder)[:budget]
            counts = list(map(sys.getrefcount, parts))
            own = [part for part, count in zip(parts, counts, strict=True) if count <= _ONLY_REFERRER]
            self._new.update(map(id, own))
            waiting += own
            budget -= len(parts)

    def is_new(self, value: Any) -> bool:
        """Whether it was made while this observed, so that nothing done to it outlasts the call. A view is as new as
        the memory that it shows."""
        if hasattr(type(value), "save_for_backward"):  # a Function's context, which PyTorch makes in compiled code
            return True
        while isinstance(value, np.ndarray) and value.base is not None:
            value = value.base
        return id(value) in self._new and not isinstance(value, (types.MappingProxyType, memoryview, np.flatiter))

    def name_of(self, value: Any) -> str:
        """Under which the code last found it."""
        return self._names.get(id(value)) or f"a {type(value).__name__}"

    def name_as(self, part: Any, whole: Any) -> None:
        self._names[id(part)] = self.name_of(whole)

    def here(self, reason: str) -> Refusal:
        if self.line is None:
            return Refusal(reason, ())
        code, line = self.line
        return Refusal(reason, [traceback.FrameSummary(code.co_filename, line, code.co_name, lookup_line=False)])

    def read(self, location: Location) -> Any:
        value = location.get()
        self.guard(location, value)
        self.find(value, location.name)
        return value

    def read_key(self, location: Location) -> None:
        """The code learns that a dict has this entry, and not what it holds."""
        self.read(location)

    def find(self, value: Any, name: str = "") -> None:
        """The code has come upon an object, perhaps under a name."""
        if not isinstance(value, ATOMS):
            known = self._names.get(id(value))
            self._names[id(value)] = name or known or ""
            if known is None and not self.is_new(value):
                self.reach(value)

    def guard(self, location: Location, value: Any) -> None:
        self.guards.add(location, value)

    def reach(self, value: Any) -> None:
        """Called once for each object that is found. No instruction shows that a call reads a function's defaults."""
        function = value.__func__ if isinstance(value, (types.MethodType, staticmethod, classmethod)) else value
        if isinstance(function, types.FunctionType) and origin_of(function.__globals__) is Origin.USER:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                location = locations.attribute(function, name)
                if location is not None and (found := location.get()) is not None:
                    self.guards.add(location._replace(name=f"{function.__name__}.{name}"), found)
                    if isinstance(found, dict):
                        self.read_contents(found)

    def read_contents(self, holder: Any, as_data: bool = False) -> None:
        """All of a container or an array. What is taken `as_data` only goes into tensors."""
        if not self.guards.add_contents(holder, self.name_of(holder)):
            what = "items" if isinstance(holder, CONTAINERS) else "bytes"
            self.read_unguarded(f"it reads {self.name_of(holder)}, which has too many {what} to compare at every call")

    def read_unguarded(self, reason: str) -> None:
        self.unguarded = self.unguarded or self.here(reason)

    def read_module_attribute(self, location: Location) -> None:
        """Of one of rnnx's modules, or of the user's subclass."""
        self.read(location)

    def inspect_tensor(self, tensor: Tensor) -> None:
        """The code asks for its dtype, its device or whether it learns, all of which a parameter may change."""

    def inspect_number(self) -> None:
        """A float is used in some other way than in arithmetic with a tensor, so it may decide a branch."""

    def note_operator(self, operands: Sequence[Any]) -> None:
        """Arithmetic or a comparison."""

    def note_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Of any callable. One that only passes the call on, as a method or a partial does, is followed by the next."""

    def write(self, location: Location, value: Any, deed: str) -> None:
        self.guard(location, location.get())  # the write may be no change only because of what is there
        self.journal.add(location, value, self.here(f"it {deed} {location.name}"))

    def write_module_attribute(self, location: Location, value: Any) -> None:
        self.write(location, value, "sets the attribute")

    def call_foreign_module(self, module: Any) -> None:
        """One of PyTorch's is about to run, with its hooks."""

    def mutate(self, target: Any, deed: str, appended: tuple[Any, ...] = ()) -> None:
        """A compiled function changes a container, an array or a random generator."""
        self.act(f"it {deed} {self.name_of(target)}")

    def advance(self, iterator: Any) -> None:
        self.act(f"it takes the next item of {self.name_of(iterator)}")

    def act(self, reason: str) -> None:
        """Anything else that must happen each time that the code runs, or that may give another answer."""
        self.effect = self.effect or self.here(reason)

    def settle(self) -> None:
        while self.after_instruction:
            self.after_instruction.pop()()

    def first_effect(self) -> Refusal | None:
        """Of any kind."""
        return self.effect or next((write.refusal for write in self.journal.changes()), None)
