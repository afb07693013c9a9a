"""Whose code is followed, and which of the rest is known to do nothing but compute."""

from __future__ import annotations

import enum
import functools
import os
import sys
from collections.abc import Mapping
from typing import Any

from rnnx._core import Tensor

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep


class Origin(enum.Enum):
    USER = enum.auto()  # followed wherever it is called from
    LIBRARY = enum.auto()  # followed when followed code calls it
    TRUSTED = enum.auto()  # not followed, though the user's code that it calls is
    SEALED = enum.auto()  # not followed, and nor is anything that it calls


# By the longest prefix of a module's name. A scheduler's step is run again before each replay, so it needs no guards.
_ORIGINS = {
    "rnnx": Origin.TRUSTED,
    "rnnx.backends": Origin.SEALED,
    "rnnx.backends.runtime.scopes": Origin.TRUSTED,
    "rnnx.optim._group": Origin.SEALED,
    "numpy": Origin.TRUSTED,
    "torch": Origin.TRUSTED,
    "torch._dynamo": Origin.TRUSTED,
    "torch.nn.modules": Origin.USER,
    "torch.nn.utils": Origin.USER,
    "importlib": Origin.SEALED,
    "_frozen_importlib": Origin.SEALED,
    "_frozen_importlib_external": Origin.SEALED,
    "warnings": Origin.SEALED,
    "_py_warnings": Origin.SEALED,
    "typing": Origin.TRUSTED,
    "abc": Origin.TRUSTED,
}

# Modules whose compiled functions depend only on their arguments, and change nothing.
_PURE_MODULES = frozenset({
    "rnnx", "numpy", "builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools",
    "collections", "_collections", "types", "typing", "_typing", "abc", "_abc", "re", "_sre", "_struct", "_bisect",
    "_string", "_json", "decimal", "_decimal", "warnings", "_warnings", "_py_warnings", "weakref", "_weakref",
    "importlib", "_frozen_importlib", "_random", "_stat",
})  # fmt: skip
_IMPURE_NAMES = frozenset({
    "print", "input", "open", "breakpoint", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savez",
    "savez_compressed", "savetxt", "tofile", "dump", "get_printoptions", "set_printoptions", "seterr",
})  # fmt: skip
_PURE_NAMES = frozenset({
    "sys._getframe", "sys.exc_info", "sys.intern", "sys.is_finalizing", "_thread.get_ident", "_thread.allocate_lock",
    "_thread.RLock", "_thread.lock", "posix.getpid", "posix.fspath",
})  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _origin(module: str, file: str | None) -> Origin:
    if module.startswith("namedtuple_"):  # a constructor that was generated
        return Origin.TRUSTED
    is_standard = module.partition(".")[0] in sys.stdlib_module_names and (file or _STANDARD_FOLDER).startswith(
        _STANDARD_FOLDER
    )
    while module and module not in _ORIGINS:
        module = module.rpartition(".")[0]
    return _ORIGINS.get(module, Origin.LIBRARY if is_standard else Origin.USER)


def origin_of(namespace: Mapping[str, Any]) -> Origin:
    """Of the code that has these globals."""
    return _origin(namespace.get("__name__") or "", namespace.get("__file__"))


def is_pure(module: str, name: str, framework: str | None) -> bool:
    """Of a function that is not followed. The tracer for a `framework` checks that one's operations itself."""
    package = module.partition(".")[0]
    if f"{module}.{name}" in _PURE_NAMES:
        return True
    return (package in _PURE_MODULES or package == framework) and name not in _IMPURE_NAMES


def is_tensor(value: Any) -> bool:
    """Ours or PyTorch's."""
    return isinstance(value, Tensor) or hasattr(type(value), "__torch_dispatch__")
