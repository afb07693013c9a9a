"""Another library's OpenMP threads, which run launches instead of pool.c's workers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator

from rnnx.backends.runtime import openmp
from rnnx.backends.runtime.foreign import ForeignContext

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's and Intel's runtimes have them too


class _Team(ctypes.Structure):
    """As in pool.c."""

    _fields_ = (*((name, ctypes.c_void_p) for name in _FUNCTIONS), ("threads", ctypes.c_int))


@functools.cache
def _team(library: str, threads: int) -> _Team:
    addresses = [openmp.function_address(library, name) for name in _FUNCTIONS]
    return _Team(*addresses, threads) if all(addresses) and not openmp.may_be_inherited() else _Team(threads=threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)


@contextlib.contextmanager
def on_team_of(other: ForeignContext, use_team: Callable[..., None]) -> Iterator[None]:
    team = _team(other.library, other.threads)
    try:
        use_team(ctypes.byref(team))
        yield
    finally:
        use_team(None)
