"""Another library's OpenMP threads, in the place of pool.c's helpers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

from rnnx.backends.foreign import Neighbour

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")  # LLVM's and Intel's runtimes have them too


class _Team(ctypes.Structure):
    """As in pool.c."""

    _fields_ = (*((name, ctypes.c_void_p) for name in _FUNCTIONS), ("threads", ctypes.c_int))


@functools.cache
def _team(library: str, threads: int) -> _Team | None:
    try:
        loaded = ctypes.CDLL(library)
        return _Team(*(ctypes.cast(loaded[name], ctypes.c_void_p) for name in _FUNCTIONS), threads)
    except (OSError, AttributeError):
        return None


@contextlib.contextmanager
def on_team_of(neighbour: Neighbour, use_team: Callable[..., None]) -> Iterator[None]:
    team = _team(neighbour.library, neighbour.threads)
    try:
        use_team(team and ctypes.byref(team))
        yield
    finally:
        use_team(None)
