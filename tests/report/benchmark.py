"""Times one case at one shape beside PyTorch's LSTM, and tells every candidate's time."""

import math
import os
import statistics
import sys
import time
import warnings

import numpy as np
import torch

from rnnx._bench import ours, race, with_torch
from rnnx._bench.cases import CASES, TIMED_RATE
from rnnx._bench.problem import Problem, Shape
from rnnx._core.convert import host_array
from rnnx.backends.runtime import tuner
from rnnx.backends.thresholds import host as host_thresholds
from tests.report.child import open_device, tell

TARGETS = {"lstm": 0.9, "custom": 0.7}
ROUNDS, SECONDS_PER_TIMING = 3, 0.2


def beside(device):
    """The same hardware as PyTorch names it, or else the CPU."""
    return device._torch_name if device._torch_name and torch.cuda.is_available() else "cpu"


def median_seconds(work):
    times = []
    while sum(times) < SECONDS_PER_TIMING:
        start = time.perf_counter()
        work(TIMED_RATE)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tell_candidates():
    for outcome in tuner.outcomes:
        tell("line", f"{outcome.title}:")
        for name, seconds in sorted(outcome.seconds.items(), key=lambda entry: entry[1]):
            tell("line", f"    {1e3 * seconds:9.3f} ms  {name}{'  (chosen)' * (name == outcome.chosen)}")
        for name, why in outcome.dropped.items():
            tell("line", f"    {'dropped':>12}  {name}: {why}")


def main(case, shape):
    os.environ["RNNX_TUNE"], host_thresholds.AUTOTUNE_MAX_SECONDS = "1", math.inf
    warnings.showwarning = lambda message, *_, **__: tell("line", f"warning: {message}")
    torch_device = beside(open_device())
    problem, peers_problem = Problem(case, shape), Problem(case, shape)
    work, path = ours.prepare(problem)
    got = list(map(host_array, problem.checked(work)))
    tell_candidates()

    peer = with_torch.prepare(peers_problem, torch_device)
    want = [result.detach().cpu().numpy() for result in peers_problem.checked(peer)]
    if not race.agree(got, want, CASES[case].tolerance):
        tell("failed", "FAILED: the results differ from PyTorch's.")
    lstm = peer if case != "custom" else with_torch.prepare(Problem("lstm", shape), torch_device)
    lstm(TIMED_RATE)
    own, theirs = np.median([(median_seconds(work), median_seconds(lstm)) for _ in range(ROUNDS)], axis=0)
    target = "" if torch_device == "cpu" or case not in TARGETS else f" (target {TARGETS[case]})"
    times = f"{path} {1e3 * own:.2f} ms, PyTorch's LSTM on {torch_device} {1e3 * theirs:.2f} ms"
    tell("line", f"{times}: ratio {theirs / own:.2f}{target}")


if __name__ == "__main__":
    main(sys.argv[1], Shape(*map(int, sys.argv[2].split("x"))))
