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
from tests.report.child import open_device, tell

TARGETS = {"lstm": 0.9, "custom": 0.7}
ROUNDS, SECONDS_PER_TIMING = 3, 0.2
REPETITIONS = 20  # of its training step that a case is worth, with its autotuning


def beside(device):
    """The same hardware as PyTorch names it, or else the CPU."""
    return device._torch_name if device._torch_name and torch.cuda.is_available() else "cpu"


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


def main(case, shape, most_operations):
    problem, peers_problem = cases.problem(case, shape), cases.problem(case, shape)
    if REPETITIONS * problem.operations() > most_operations:
        tell("line", "Left out: at this device's speed on a smaller shape, it would not end in time.")
        return
    os.environ["RNNX_TUNE"], host_thresholds.AUTOTUNE_MAX_SECONDS = "1", math.inf
    warnings.showwarning = lambda message, *_, **__: tell("line", f"warning: {message}")
    torch_device = beside(open_device())
    work, path = cases.prepare("rnnx", problem, "")
    got = list(map(on_host, problem.checked(work)))
    tell_candidates()

    peer, _ = cases.prepare("torch", peers_problem, torch_device)
    if not race.agree(got, list(map(on_host, peers_problem.checked(peer))), cases.CASES[case].tolerance):
        tell("failed", "FAILED: the results differ from PyTorch's.")
    if case == "custom":
        peer, _ = cases.prepare("torch", cases.problem("lstm", shape), torch_device)
    peer(cases.TIMED_RATE)
    own, theirs = np.median([(median_seconds(work), median_seconds(peer)) for _ in range(ROUNDS)], axis=0)
    tell("speed", problem.operations() / own)
    target = "" if torch_device == "cpu" or case not in TARGETS else f" (target {TARGETS[case]})"
    kind = "loop" if cases.CASES[case].family in ("cells", "bridge") else "LSTM"
    times = f"{path} {1e3 * own:.2f} ms, PyTorch's {kind} on {torch_device} {1e3 * theirs:.2f} ms"
    tell("line", f"{times}: ratio {theirs / own:.2f}{target}")


if __name__ == "__main__":
    main(sys.argv[1], tuple(map(int, sys.argv[2].split("x"))), float(sys.argv[3]))
