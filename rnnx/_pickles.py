"""The paths by which pickles name rnnx's classes and functions. Pickles are users' data, so they must outlive a layout.

A new pickle names a public module: `rnnx.nn.LSTM`, wherever that class is defined. The pickles of release 8e534fb name
the private modules of that time, which `answer_old_paths` leads to today's objects.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

from rnnx._core import Tensor
from rnnx._ops.reductions import Chosen
from rnnx.backends import registry
from rnnx.backends.device import Device
from rnnx.interop import _keras
from rnnx.interop._onnx import layers
from rnnx.nn._explain import Explanation, Record
from rnnx.nn._module.copies import Arguments
from rnnx.nn._module.hooks import Hook, RemovableHandle
from rnnx.nn._module.module import Mismatch
from rnnx.optim._group import Group

_PUBLIC_MODULES = (
    "rnnx",
    "rnnx.linalg",
    "rnnx.nn",
    "rnnx.nn.functional",
    "rnnx.optim",
    "rnnx.interop",
    "rnnx.distributed",
)

# What a pickle can hold but rnnx does not export. Each keeps this name for good, as does `rnnx.interop._Fused`.
_UNEXPORTED: dict[str, Any] = {
    "rnnx._Chosen": Chosen,
    "rnnx._Explanation": Explanation,
    "rnnx._Record": Record,
    "rnnx._find_device": registry._unpickled,
    "rnnx.nn._Arguments": Arguments,
    "rnnx.nn._Hook": Hook,
    "rnnx.nn._Mismatch": Mismatch,
    "rnnx.nn._RemovableHandle": RemovableHandle,
    "rnnx.optim._Group": Group,
    "rnnx.interop._OnnxActivation": layers.Function,
    "rnnx.interop._OnnxGRU": layers.OnnxGRU,
    "rnnx.interop._OnnxLSTM": layers.OnnxLSTM,
    "rnnx.interop._OnnxLSTMCell": layers.OnnxLSTMCell,
    "rnnx.interop._OnnxRNN": layers.OnnxRNN,
    **{f"rnnx.interop._{function.__name__}": function for function in _keras.COMPOSED_ACTIVATIONS},
}


def _has_private_path(value: object) -> bool:
    module = getattr(value, "__module__", "") if callable(value) else ""
    return module.startswith("rnnx.") and ("._" in module or ".backends" in module)


def _publish(owner: object, names: Iterable[str], module: str, prefix: str = "") -> None:
    """Of several names for one function, its own is preferred, and then one that is not an operator's."""
    members = [(name, vars(owner)[name]) for name in names if _has_private_path(vars(owner)[name])]
    members.sort(key=lambda member: (member[0] != member[1].__name__, member[0].startswith("__")))
    for name, value in members:
        if _has_private_path(value):  # or else an earlier name has taken it
            value.__module__, value.__qualname__, value.__name__ = module, prefix + name, name


def name_publicly() -> None:
    """Sets `__module__` and `__qualname__`, which are all that pickle stores of a class or a function."""
    for path in _PUBLIC_MODULES:
        module = sys.modules[path]
        _publish(module, module.__all__, path)
    _publish(sys.modules["rnnx"], ("all", "any", "max", "min", "pow", "round"), "rnnx")  # which stay out of __all__
    methods = [name for name in vars(Tensor) if name.endswith("__") or not name.startswith("_")]
    _publish(Tensor, methods, "rnnx", "Tensor.")
    for path, value in _UNEXPORTED.items():
        value.__module__, _, value.__qualname__ = path.rpartition(".")
        setattr(sys.modules[value.__module__], value.__qualname__, value)
    vars(sys.modules["rnnx.interop"])["__getattr__"] = _import_for_torch


def _import_for_torch(name: str) -> Any:
    """These import PyTorch, so they wait until a pickle asks."""
    if name == "_Fused":
        from rnnx.interop._torch.layer import Fused

        return Fused
    if name in ("_ConvertedForward", "_converted_layer", "_converted_reduce", "_converted_replica"):
        from rnnx.interop._torch.converted import PICKLED

        return PICKLED[name]
    raise AttributeError(f"module 'rnnx.interop' has no attribute {name!r}")


def _old_tensor(kind: Any, values: Any, device: Device, requires_grad: bool, grad: Tensor | None) -> Any:
    return kind._from_pickle(values, (device._spec, device.name), requires_grad, grad)


# The release's private modules, by package. `rnnx._core.tensor`, `rnnx.optim._rules` and others are still there.
_OLD_MODULES = {
    "rnnx._capture": "function",
    "rnnx._core": """arithmetic arranging creation einsum exchange function indexing methods ordering pointwise products
        reductions sampling scans shapes spellings statistics transfer writes""",
    "rnnx.interop": "_from_keras _from_onnx _onnx_layers _to_onnx",
    "rnnx.nn": """_activations _batch_norm _causal _cell _cells _containers _convolutions _copies _crf _ctc _hooks
        _layers _locked_dropout _losses _module _padding _parameter _recurrent _sequencer _state""",
}
# The names in them that differ from today's public ones.
_OLD_NAMES = {
    "Methods": "Tensor",
    "absolute": "abs",
    "all_true": "all",
    "any_true": "any",
    "largest": "max",
    "power": "pow",
    "rounded": "round",
    "smallest": "min",
    "total": "sum",
}
# And those that a search by name would miss, or mistake for another.
_OLD_OBJECTS = {
    ("rnnx._core.transfer", "_unpickled"): _old_tensor,
    ("rnnx.interop._onnx_layers", "Function"): layers.Function,
}


def _find_moved(old_module: str, name: str) -> Any:
    if (old_module, name) in _OLD_OBJECTS:
        return _OLD_OBJECTS[old_module, name]
    if not name.startswith("_"):
        for owner in (*(sys.modules[module] for module in _PUBLIC_MODULES), Tensor):
            for today in (_OLD_NAMES.get(name, name), f"_{name}"):
                if isinstance(found := vars(owner).get(today), (type, types.FunctionType)):
                    return found
    raise AttributeError(f"module {old_module!r} has no attribute {name!r}")


def answer_old_paths() -> None:
    """Each old path becomes an empty module, unless it is still one, that looks a name up when a pickle asks for it."""
    for package, names in _OLD_MODULES.items():
        for name in names.split():
            path = f"{package}.{name}"
            module = sys.modules.setdefault(path, types.ModuleType(path))
            vars(module)["__getattr__"] = functools.partial(_find_moved, path)
