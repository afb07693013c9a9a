"""Follows what a function reads and sets, of tensors and modules, while it is being recorded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from rnnx._core import Tensor, mirror
from rnnx._core.context import watcher
from rnnx._core.convert import on_host
from rnnx._jit import computed_masks, trees
from rnnx._jit.attributes import AttributeRef, Watched
from rnnx._jit.calls import Call, objects_in
from rnnx._jit.inputs import Inputs
from rnnx._observe import calls, locations
from rnnx._observe.guards import BUFFERS, CONTAINERS
from rnnx._observe.locations import ABSENT, Location, own_attributes
from rnnx._observe.observer import Observer
from rnnx.backends.array import Array, Shape, Storage, next_serial, plain
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.commands import CommandRecorder

AttributeKey = tuple[int, str]  # the id of its owner, and its name

_UNWATCHED = frozenset({"__class__", "_arguments", "_buffers", "_own_cells", "_option_defaults"})


def _children(module: Watched | None) -> list[Any]:
    """What a walk over a module's attributes looks for: submodules, functions and parameters."""
    items = () if module is None else own_attributes(module).items()
    found = [(name, v) for name, v in items if callable(v) or (isinstance(v, Tensor) and type(v) is not Tensor)]
    return [(name, trees.Opaque(value)) for name, value in found]


class _PythonObserver(Observer):
    """Follows the function's own code. It leaves the attributes of modules to the watcher, which can carry them."""

    reading: object = None  # the attribute of a module that the followed code is about to read

    def read_module_attribute(self, location: Location) -> None:
        self.reading = location.identity

    def inspect_tensor(self, tensor: Tensor) -> None:
        if tensor._trace is None and (watching := watcher()):
            watching.note_use(tensor)

    def write_module_attribute(self, location: Location, value: Any) -> None:
        pass


class EffectsOnly(Observer):
    """Follows Python only for its effects, where what it reads cannot change, and so needs no guard."""

    def guard(self, location: Location, value: Any) -> None: ...
    def read_contents(self, holder: Any, as_data: bool = False) -> None: ...


class CallWatcher:
    """A recorded call's `context.Watcher`. Each attribute that the call reads is one of two things.

    Most are `constants`, which the recording guards. Gradients, and attributes that the function itself sets from call
    to call, are `carried`: they are passed in and out like further arguments and results.
    """

    follows_python = True  # its bytecode, to find its reads and its effects
    results_are_apart = False  # each is dense, in memory of its own

    def __init__(self, call: Call, earlier: Sequence[Shape], known_to_be_carried: set[AttributeKey]) -> None:
        """`earlier` has the sizes of other calls with this description."""
        self.recorder, self.call = CommandRecorder(self), call
        self._first_serial = self.since = next_serial()  # `since` comes after the copies of the arguments
        self.inputs = Inputs(self.recorder, call, earlier)
        self.learning: dict[int, Tensor] = {}  # older tensors to which gradients flow, by the id of their edge
        self.in_graph: dict[Storage, Array] = {}  # older memory that the backward pass may read
        self.branches: list[tuple[Array, Any]] = []  # what the host read, and the value that a replay must find there
        self.constants: dict[AttributeKey, tuple[AttributeRef, Any]] = {}
        self.carried: dict[AttributeKey, tuple[AttributeRef, Any]] = {}
        self.writes: dict[AttributeKey, AttributeRef] = {}
        self.conditions: list[Callable[[], bool]] = []  # which, like constants, fail only after a noted change
        self.used: weakref.WeakSet[Storage] = weakref.WeakSet()  # of tensors that were there before the call
        self.observer: Any = _PythonObserver()
        self.known_to_be_carried = known_to_be_carried
        self._copies: dict[AttributeKey, Any] = {}  # of carried values, as the function sees them
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._walked: set[int] = set()

    def note_like(self, like: Tensor | None) -> None:
        if like is not None and type(like) is not Tensor:  # a parameter, which may move
            self.note_use(like)

    def take_arguments(self, arguments: Sequence[Any], like: Tensor | None) -> Any:
        self.note_like(like)
        for part in objects_in(arguments):
            self.observer.find(part, f"an argument of type {type(part).__name__}")
            if hasattr(part, "__array__"):
                self.recorder.refuse(
                    f"an argument is a {type(part).__module__}.{type(part).__name__}, not a NumPy array"
                )
        copy = self.inputs.of_arguments(arguments, like)
        self.since = next_serial()
        self._made.update({id(view): view for view in self.inputs.views})
        for container in trees.lists_and_dicts(copy):  # which are compared with the caller's afterwards
            self.observer.note_new(container)
        return copy

    def written_outside(self) -> set[Storage]:
        """What was there before the call, and the function wrote to."""
        return {storage for storage in self.recorder.written if storage not in self.recorder.allocated}

    def pass_on_write(self, storage: Storage) -> None:
        self.inputs.pass_on_write(storage)

    def write_back(self) -> None:
        for index in self.inputs.overwritten():
            storage = self.inputs.items[index].storage
            assert storage is not None
            self.pass_on_write(storage)

    def release_tensors(self) -> None:
        self.inputs.release()
        self._copies, self.carried, self.branches = {}, {}, []

    def obstacle(self) -> str | None:
        """Any further reason why the call cannot be replayed."""
        return None

    def allows_read(self, array: Array, values: NDArray[Any]) -> bool:
        return False

    def is_older(self, tensor: Tensor) -> bool:
        """Whether a tensor was there before the call."""
        return tensor._array.storage not in self.recorder.allocated and self._made.get(id(tensor)) is not tensor

    def note_operation(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for tensor in inputs:
            self.note_use(tensor)
        self._made.update({id(result): result for result in results})
        if self.call.rules.keeps_graph and any(result._origin for result in results):
            self.note_differentiated(inputs)

    def note_differentiated(self, tensors: Sequence[Tensor]) -> None:
        """They are the inputs of a node, or the call's results."""
        for tensor in tensors:
            if tensor._array.storage not in self.recorder.allocated:
                self.in_graph[tensor._array.storage] = plain(tensor._array)
            if tensor._requires_grad and self.is_older(tensor):
                self.learning[id(tensor._origin or tensor)] = tensor

    def note_use(self, tensor: Tensor) -> None:
        self.recorder.use(tensor.device)
        if self.is_older(tensor):
            self.used.add(tensor._array.storage)
            self._read(tensor, "_array")
            self._read(tensor, "_requires_grad")

    def note_node(self, serial: int) -> None:
        if serial <= self._first_serial:
            self.recorder.refuse("its backward pass goes on into a graph from outside")

    def note_write(self, owner: Any, name: str) -> None:
        is_visible = self.is_older(owner) if isinstance(owner, Tensor) else "_is_private" not in own_attributes(owner)
        if is_visible:
            self.writes[id(owner), name] = AttributeRef(weakref.ref(owner), name)

    def gradient(self, tensor: Tensor) -> Any:
        return self._read(tensor, "_grad") if self.is_older(tensor) else tensor._grad

    def _read(self, owner: Any, name: str) -> Any:
        key, ref = (id(owner), name), AttributeRef(weakref.ref(owner), name)
        value = ref.get()
        if key in self.writes or key in self.constants:
            return value
        if key not in self.carried:
            if name != "_grad" and key not in self.known_to_be_carried:
                self.constants[key] = ref, value
                return value
            self.carried[key], self._copies[key] = (ref, value), self.inputs.of_attribute(value)
        return self._copies[key]

    def attribute(self, module: Watched, name: str) -> Any:
        if name == "__dict__":
            self._note_walk(module)
        elif name not in _UNWATCHED and "_is_private" not in own_attributes(module):
            first = (id(module), name) not in self.constants
            value = self._read(module, name)
            if value is not ABSENT:
                self._note_contents(module, name, value)
                return value
            if first:
                self._note_class_attribute(type(module), name)
        return object.__getattribute__(module, name)

    def _note_walk(self, module: Watched) -> None:
        if id(module) not in self._walked and "_is_private" not in own_attributes(module):
            self._walked.add(id(module))
            owner, children = weakref.ref(module), _children(module)
            self.conditions.append(lambda: owner() is None or _children(owner()) == children)

    def _note_contents(self, module: Watched, name: str, value: Any) -> None:
        """Code that is not followed may read all of a container or an array."""
        is_followed = self.observer.reading == (id(own_attributes(module)), name)
        self.observer.reading = None
        self.observer.find(value, name)
        has_contents = isinstance(value, (tuple, *CONTAINERS, *BUFFERS))
        if has_contents and not is_followed and (id(module), name) in self.constants:
            calls.use(self.observer, value)

    def _note_class_attribute(self, kind: type, name: str) -> None:
        """Nothing reports a change to a class, so a user's is looked at in every call."""
        holder = next((base for base in kind.__mro__ if name in vars(base)), Watched)
        if not holder.__module__.startswith("rnnx."):
            for base in kind.__mro__[: kind.__mro__.index(holder) + 1]:
                self.observer.read(locations.class_attribute(base, name))

    def note_structure(self, tensor: Tensor, stays_symbolic: bool) -> Any:
        """The values of lengths or a mask, which decide what is launched. Those of an argument are a `HostArray`."""
        self.note_use(tensor)
        origin, recorder = mirror.origin_of(tensor._array), self.recorder
        root = origin.array.storage
        if root not in recorder.written and (values := self.inputs.values_in(root, tensor.dtype)) is not None:
            return origin.select(values)
        inputs = self.inputs.items, self.inputs.symbols
        if stays_symbolic and (computed := computed_masks.values_of(recorder, tensor._array, *inputs)) is not None:
            return computed
        if root in recorder.written or (root in recorder.allocated and root not in recorder.uploaded):
            recorder.refuse("the host needs values that it has computed, as for a boolean index or a size")
        elif root not in recorder.allocated:
            version, writes = root.version, root.version.writes
            recorder.guards.append(lambda: version.writes == writes)
        with recording.unrecorded():
            return on_host(tensor)


class BuiltInWatcher(CallWatcher):
    """For a call that runs only rnnx's own code."""

    follows_python = False
