"""The OpenMP runtimes that other libraries have brought into the process. rnnx loads none itself."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_RUNTIME = re.compile(r"/.*/lib[gi]?omp\d*(?:-\w+)?\.so[.\d]*$", re.MULTILINE)  # a wheel adds a hash to the name
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


def may_be_inherited() -> bool:
    """Whether this process is a forked child, in which libgomp would wait for ever for its parent's threads."""
    with contextlib.suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(after_name[6]) & _FORKED_WITHOUT_EXEC)
    return False


def binds_threads() -> bool:
    """Whether a runtime, once it starts, is asked to pin threads: the one that started it too."""
    return sys.platform == "linux" and any(map(os.environ.get, _BINDING))


def _places_of(runtime: ctypes.CDLL) -> list[set[int]]:
    found = []
    for place in range(runtime.omp_get_num_places()):
        cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cores)
        found.append(set(cores))
    return found


def places() -> list[set[int]]:
    """The sets of cores to which the loaded runtimes pin their threads."""
    if not binds_threads():
        return []
    found, own_cores = [], os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        for path in set(_RUNTIME.findall(Path("/proc/self/maps").read_text(errors="replace"))):
            with contextlib.suppress(OSError, AttributeError):
                found += _places_of(ctypes.CDLL(path, os.RTLD_NOLOAD))
    if os.sched_getaffinity(0) != own_cores:  # LLVM's and Intel's pin a thread that asks
        os.sched_setaffinity(0, own_cores)
    return found


def function_address(library: str, name: str) -> int | None:
    """Of the function that `library` calls by this name. A runtime in LD_PRELOAD goes before the one that it links."""
    scopes = [library] if sys.platform == "darwin" else [None, library]  # macOS binds a name to its own library
    for scope in scopes:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(ctypes.CDLL(scope)[name], ctypes.c_void_p).value
    return None
