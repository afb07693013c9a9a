"""One contender on one problem, in a new process: so that its threads and its memory are its own."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import re
import statistics
import sys
import time
import warnings
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import rnnx
from rnnx._bench import cases
from rnnx._bench.cases import PEERS, TIMED_RATE, Sizes
from rnnx._core.convert import host_array
from rnnx._engine import dispatch

_PAUSE = 0.05  # seconds, in which the last contender's threads stop spinning


class Contender(NamedTuple):
    name: str  # a key of PEERS, or else a variant of rnnx
    device: str
    variables: Mapping[str, str] = {}
    fuse: bool = True


def _host_bytes(field: str) -> int | None:
    """Linux only."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) << 10
    return None


def _idle_bytes() -> int | None:
    """What the process holds and uses. Memory that a compiler has freed would hide as much of a later peak."""
    gc.collect()
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    return _host_bytes("VmRSS")


def _peak_bytes(contender: Contender, idle: int | None) -> int | None:
    if contender.name == "torch" and contender.device != "cpu":
        return int(sys.modules["torch"].cuda.max_memory_reserved(contender.device))
    if contender.name not in PEERS and (held := rnnx.device().held_bytes()) is not None:
        return held
    peak = _host_bytes("VmHWM")
    return None if peak is None or idle is None else max(0, peak - idle)


def _serve(contender: Contender, case: str, shape: Sizes, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    os.environ.update(contender.variables, RNNX_BACKEND="numpy" if contender.name in PEERS else contender.device)
    dispatch.options.fuse = contender.fuse
    try:
        # Idle is with the weights and data, after a tiny problem that loads the libraries and builds the kernels.
        problem = cases.problem(case, shape)
        cases.prepare(contender.name, problem.tiny(), contender.device)[0](TIMED_RATE)
        work, path = cases.prepare(contender.name, problem, contender.device)
        idle = _idle_bytes()
        results = problem.checked(work)
        pipe.send((path, _peak_bytes(contender, idle), [host_array(result) for result in results]))
        del results
        while seconds := pipe.recv():
            times: list[float] = []
            while len(times) < 2 or sum(times) < seconds:
                start = time.perf_counter()
                work(TIMED_RATE)
                times.append(time.perf_counter() - start)
            pipe.send(statistics.median(times))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


class Worker:
    def __init__(self, contender: Contender, case: str, shape: Sizes) -> None:
        self.name = contender.name
        self.times: list[float] = []
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contender, case, shape, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            answer = "its process died. It may have run out of memory"
        if isinstance(answer, str):
            raise ValueError(f"{self.name} failed: {answer}")
        return answer

    def wait_until_ready(self) -> None:
        self.path, self.peak_bytes, self.results = self._receive()

    def time(self, seconds: float) -> None:
        """Adds the median of the repetitions that fit in `seconds` to `times`."""
        time.sleep(_PAUSE)
        self._pipe.send(seconds)
        self.times.append(self._receive())

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
