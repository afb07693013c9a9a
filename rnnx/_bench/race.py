"""Chooses what to compare on a device, checks that they agree, and times them in turns."""

from __future__ import annotations

import contextlib
import importlib.util
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnx._bench.cases import CASES, PEERS, Sizes, problem
from rnnx._bench.worker import Contender, Worker
from rnnx.backends.device import Device


def installed_peers(device: Device) -> list[str]:
    """Those that can run on the same hardware."""
    found = [name for name, needs in PEERS.items() if all(map(importlib.util.find_spec, needs))]
    if device._torch_name == "cpu":
        return found
    if not device._torch_name or "torch" not in found:
        return []
    code = f"import torch; torch.zeros(1, device={device._torch_name!r})"
    trial = subprocess.run([sys.executable, "-c", code], capture_output=True)
    return ["torch"] if trial.returncode == 0 else []


def contenders(device: Device, peers: Sequence[str], case: str) -> tuple[list[Contender], list[Contender]]:
    """Ours, and their rivals. Without a peer, the rivals are rnnx's own slow paths."""
    own = [Contender("rnnx", device._spec)]
    own += [Contender(f"rnnx {name}", device._spec, variables) for name, variables in device._variants.items()]
    rivals = [Contender(name, str(device._torch_name)) for name in peers if name in CASES[case].peers]
    return own, rivals or [Contender("stepwise", device._spec, fuse=False), Contender("numpy", "numpy")]


def agree(results: Sequence[Any], reference: Sequence[Any], tolerance: float = 1e-4) -> bool:
    return all(
        got.shape == want.shape and np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)
        for got, want in zip(results, reference, strict=True)
    )


def race(
    own: Sequence[Contender], rivals: Sequence[Contender], case: str, shape: Sizes, rounds: int, seconds: float
) -> list[dict[str, Any]]:
    """A row for each of `own`."""
    label = "x".join(map(str, shape))
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(c, case, shape))) for c in (*own, *rivals)]
        for worker in workers:
            worker.wait_until_ready()
        reference = workers[len(own)]
        for worker in workers:
            if not agree(worker.results, reference.results, CASES[case].tolerance):
                raise ValueError(
                    f"{worker.name} and {reference.name} disagree on {case} {label}, so nothing was timed."
                )
        for _ in range(rounds):
            for worker in workers:
                worker.time(seconds)

    def figures(worker: Worker) -> dict[str, Any]:
        return {"ms": 1e3 * statistics.median(worker.times), "peak_bytes": worker.peak_bytes}

    others = {worker.name: figures(worker) for worker in workers[len(own) :]}
    fastest = min(others, key=lambda name: others[name]["ms"])
    operations = problem(case, shape).operations()
    rows = []
    for worker in workers[: len(own)]:
        row = {"case": case, "shape": label, "name": worker.name, "path": worker.path, **figures(worker)}
        row |= {"gflops": operations / row["ms"] / 1e6, "ratio": others[fastest]["ms"] / row["ms"]}
        rows.append({**row, "fastest_peer": fastest, "peers": others})
    return rows
