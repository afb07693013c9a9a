"""Times one case at one shape beside PyTorch, and tells every candidate's time."""

import math
import os
import statistics
import sys
import time
import warnings

import numpy as np
import torch

from rnnx._bench import cases, race
from rnnx._core.convert import host_array
from rnnx.backends.runtime import tuner
from rnnx.backends.thresholds import host as host_thresholds
from rnnx.interop._torch import crossing
from tests.report.child import open_device, tell, tell_progress

TARGETS = {"lstm": 0.9, "custom": 0.7}
ROUNDS, SECONDS_PER_TIMING = 3, 0.2
REPETITIONS = 20  # of its training step that a case is worth, with its autotuning
SPARE_SECONDS = 8  # of a job's time, which its process takes to start and to end
MIN_STEPS, MIN_BATCH = 8, 2  # down to which a shape is cut for a slow device


def beside(device):
    """The same hardware as PyTorch names it, or else the CPU."""
    return device._torch_name if device._torch_name and torch.cuda.is_available() else "cpu"


def shares_pytorchs_tensors(device):
    """Whether the device computes in their memory. Under the test double, those on the host pass for a card's."""
    if os.environ.get("RNNX_TEST_DOUBLE"):
        crossing.dlpack_device = lambda place: device._dlpack_device
    return (
        device._dlpack_device is not None
        and crossing.dlpack_device(torch.device(beside(device))) == device._dlpack_device
    )


def on_host(result):
    return result.detach().cpu().numpy() if isinstance(result, torch.Tensor) else np.asarray(host_array(result))


def median_seconds(work):
    times = []
    while sum(times) < SECONDS_PER_TIMING:
        start = time.perf_counter()
        work(cases.TIMED_RATE)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tell_candidates():
    for outcome in tuner.outcomes:
        tell("line", f"{outcome.title}:")
        for name, seconds in sorted(outcome.seconds.items(), key=lambda entry: entry[1]):
            tell("line", f"    {1e3 * seconds:9.3f} ms  {name}{'  (chosen)' * (name == outcome.chosen)}")
        for name, why in outcome.dropped.items():
            tell("line", f"    {'dropped':>12}  {name}: {why}")


def fitted(case, shape, most_operations):
    """The shape, with fewer steps and then fewer rows if it needs more operations. None if it still does."""
    steps, batch, *widths = shape
    while REPETITIONS * cases.problem(case, (steps, batch, *widths)).operations() > most_operations:
        if steps > MIN_STEPS:
            steps = max(MIN_STEPS, steps // 2)
        elif batch > MIN_BATCH:
            batch = max(MIN_BATCH, batch // 2)
        else:
            return None
    return steps, batch, *widths


def main(case, asked, most_operations, seconds, tuning_seconds):
    end = time.monotonic() + seconds
    shape = fitted(case, asked, most_operations)
    if shape is None:
        tell("line", "Left out: at this device's speed, even a few steps of these widths would not end in time.")
        return
    if shape != asked:
        tell("line", f"Cut to {'x'.join(map(str, shape))}, to end in time at this device's speed.")
    problem, peers_problem = cases.problem(case, shape), cases.problem(case, shape)
    os.environ["RNNX_TUNE"], host_thresholds.AUTOTUNE_MAX_SECONDS = "1", tuning_seconds
    host_thresholds.RACE_AFTER_LARGE_CALLS = host_thresholds.RACE_AFTER_SMALL_CALLS = math.inf  # so a scan stays fused
    warnings.showwarning = lambda message, *_, **__: tell("line", f"warning: {message}")
    tell_progress(device := open_device())
    torch_device = beside(device)
    if cases.CASES[case].needs == "torch" and not shares_pytorchs_tensors(device):
        if case == "scan":
            tell("line", "Left out: scan computes where PyTorch's tensors are, and they cannot be on this device.")
            return
        tell("line", "PyTorch's tensors are copied to this device and back.")
    work, path = cases.prepare("rnnx", problem, "")
    got = list(map(on_host, problem.checked(work)))
    tell("progress", "its first training steps")
    tell_candidates()

    peer, _ = cases.prepare("torch", peers_problem, torch_device)
    if not race.agree(got, list(map(on_host, peers_problem.checked(peer))), cases.CASES[case].tolerance):
        tell("failed", "FAILED: the results differ from PyTorch's.")
    if case == "custom":
        peer, _ = cases.prepare("torch", cases.problem("lstm", shape), torch_device)
    peer(cases.TIMED_RATE)
    rounds = [(median_seconds(work), median_seconds(peer))]
    while len(rounds) < ROUNDS and time.monotonic() + 2 * sum(rounds[0]) + SPARE_SECONDS < end:
        rounds.append((median_seconds(work), median_seconds(peer)))
    own, theirs = np.median(rounds, axis=0)
    tell("speed", problem.operations() / own)
    target = "" if torch_device == "cpu" or case not in TARGETS else f" (target {TARGETS[case]})"
    kind = "loop" if cases.CASES[case].family in ("cells", "bridge", "scanned") else "LSTM"
    times = f"{path} {1e3 * own:.2f} ms, PyTorch's {kind} on {torch_device} {1e3 * theirs:.2f} ms"
    tell("line", f"{times}: ratio {theirs / own:.2f}{target}")


if __name__ == "__main__":
    main(sys.argv[1], tuple(map(int, sys.argv[2].split("x"))), *map(float, sys.argv[3:]))
