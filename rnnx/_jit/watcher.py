"""Follows what a function reads and sets, of tensors and modules, while it is being recorded."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rnnx._core import Tensor, mirror
from rnnx._core.autograd import record
from rnnx._core.context import context, watcher
from rnnx._core.convert import as_tensor, on_host
from rnnx._core.mirror import Origin
from rnnx._jit import trees
from rnnx._jit.attributes import AttributeRef, Watched
from rnnx._observe import calls, locations
from rnnx._observe.guards import BUFFERS, CONTAINERS
from rnnx._observe.locations import ABSENT, Location, own_attributes
from rnnx._observe.observer import Observer
from rnnx.backends.array import Storage, next_serial
from rnnx.backends.runtime import recording
from rnnx.backends.runtime.recording import Input, Recorder

AttributeKey = tuple[int, str]  # the id of its owner, and its name

_UNWATCHED = frozenset({"__class__", "_arguments", "_buffers", "_own_cells", "_option_defaults"})


class CopiedInput(NamedTuple):
    """Data that differs from call to call. The function sees a copy, which each replay fills."""

    original: Any
    input: Input
    storage: Storage  # of the copy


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


class CallWatcher:
    """A recorded call's `context.Watcher`. Each attribute that the call reads is one of two things.

    Most are `constants`, which the recording guards. Gradients, and attributes that the function itself sets from call
    to call, are `carried`: they are passed in and out like further arguments and results.
    """

    def __init__(self, known_to_be_carried: set[AttributeKey], max_bytes: float) -> None:
        self.recorder = Recorder(self, max_bytes)
        self.grad_enabled = context.grad_enabled
        self._first_serial = next_serial()
        self.inputs: list[CopiedInput] = []
        self.shaping: dict[int, NDArray[Any]] = {}  # by index, the values of the inputs that a layout was made from
        self.constants: dict[AttributeKey, tuple[AttributeRef, Any]] = {}
        self.carried: dict[AttributeKey, tuple[AttributeRef, Any]] = {}
        self.writes: dict[AttributeKey, AttributeRef] = {}
        self.conditions: list[Callable[[], bool]] = []  # which, like constants, fail only after a noted change
        self.used: weakref.WeakSet[Storage] = weakref.WeakSet()  # of tensors that were there before the call
        self.observer = _PythonObserver()
        self._known_to_be_carried = known_to_be_carried
        self._copies: dict[AttributeKey, Any] = {}  # of carried values, as the function sees them
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._walked: set[int] = set()

    def take_arguments(self, arguments: Sequence[Any], like: Tensor | None) -> Any:
        if like is not None and type(like) is not Tensor:  # a parameter, which may move
            self.note_use(like)
        for part in trees.objects_in(arguments):
            self.observer.find(part, f"an argument of type {type(part).__name__}")
            if hasattr(part, "__array__"):
                self.recorder.refuse(
                    f"an argument is a {type(part).__module__}.{type(part).__name__}, not a NumPy array"
                )
        copy = self._copy_of(arguments, like)
        for container in trees.lists_and_dicts(copy):  # which are compared with the caller's afterwards
            self.observer.note_new(container)
        return copy

    def tensors(self) -> list[int]:
        """The caller's tensors among `inputs`, as opposed to its NumPy arrays."""
        return [number for number, copied in enumerate(self.inputs) if not copied.input.from_host]

    def written_outside(self) -> set[Storage]:
        """What was there before the call, and the function wrote to."""
        return {storage for storage in self.recorder.written if storage not in self.recorder.allocated}

    def overwritten(self) -> list[int]:
        """The caller's tensors, among `inputs`, that the function wrote to in place."""
        return [number for number in self.tensors() if self.inputs[number].storage in self.recorder.written]

    def pass_on_write(self, storage: Storage) -> None:
        """Keeps the caller's tensors and their copies equal, since one may also be reached in another way."""
        tensors = [copied for copied in self.inputs if not copied.input.from_host]
        with recording.unrecorded():
            for copied in tensors:
                if copied.storage is storage:
                    storage = copied.original.copy_(Tensor._wrap(copied.input.array))._array.storage
            for copied in tensors:
                if copied.original._array.storage is storage:
                    storage.device.assign(copied.input.array, copied.original._array)
                    mirror.pass_on(None, copied.storage.whole(copied.original.dtype))

    def write_back(self) -> None:
        for number in self.overwritten():
            self.pass_on_write(self.inputs[number].storage)

    def release_tensors(self) -> None:
        """Drops the call's tensors, so that only those that the function itself has kept stay alive."""
        self.inputs, self._copies, self.carried = [], {}, {}

    def _copy_of(self, value: Any, like: Tensor | None = None) -> Any:
        """`value`, with its data replaced by tensors that belong to the recording."""
        leaves: list[Any] = []
        rebuild = trees.template(value, lambda part: trees.is_data(part, self.grad_enabled), leaves)
        return rebuild([self._copied(leaf, like) for leaf in leaves])

    def _copied(self, data: Any, like: Tensor | None) -> Tensor:
        with recording.unrecorded():
            if isinstance(data, Tensor):
                copy = record(data.device.copy(data._array), [data], lambda g: [g])
                mirror.pass_on(data._array, copy._array)
            else:
                copy = as_tensor(data, like)
        self.recorder.note_allocation(copy._array)
        from_host = not isinstance(data, Tensor)
        self.inputs.append(CopiedInput(data, Input(copy._array.alias(), from_host), copy._array.storage))
        return copy

    def is_older(self, tensor: Tensor) -> bool:
        """Whether a tensor was there before the call."""
        return tensor._array.storage not in self.recorder.allocated and self._made.get(id(tensor)) is not tensor

    def note_operation(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for tensor in inputs:
            self.note_use(tensor)
        self._made.update({id(result): result for result in results})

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
            if name != "_grad" and key not in self._known_to_be_carried:
                self.constants[key] = ref, value
                return value
            self.carried[key], self._copies[key] = (ref, value), self._copy_of(value)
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

    def note_check(self, check: Callable[..., bool], *origins: Origin | None) -> None:
        """Before a replay the host knows the new arguments, but nothing that the function will write."""
        if any(origin and origin.array.storage in self.recorder.written for origin in origins):
            self.recorder.checks.append(lambda: False)
            return
        inputs = {copied.storage: copied.input.array.storage for copied in self.inputs}
        own = [origin and origin.within(inputs.get(origin.array.storage)) for origin in origins]
        self.recorder.checks.append(lambda: check(*own))

    def note_structure(self, tensor: Tensor) -> NDArray[Any]:
        """The values of lengths or a mask, which decide what is launched."""
        self.note_use(tensor)
        root = mirror.origin_of(tensor._array).array.storage
        if root in self.recorder.written or (root in self.recorder.allocated and not self._is_known(root)):
            self.recorder.refuse("it computes a whole sequence's lengths or mask, or a size, from its arguments")
        elif root not in self.recorder.allocated:
            version, writes = root.version, root.version.writes
            self.recorder.guards.append(lambda: version.writes == writes)
        with recording.unrecorded():
            for number, copied in enumerate(self.inputs):
                if copied.storage is root:
                    self.shaping[number] = on_host(copied.original).copy()
            return on_host(tensor)

    def _is_known(self, storage: Storage) -> bool:
        return storage in self.recorder.uploaded or any(copied.storage is storage for copied in self.inputs)
