"""Runs the tests of a GPU and then the benchmark, within a time limit, and writes a report as it goes.

RNNX_BACKEND chooses the device. Other arguments go to pytest. This process touches no driver, so it outlives any.
"""

import argparse
import collections
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.report.child import PATIENCE, Child

LAYERS = ["200x8x64x64x1", "50x50x128x128x2", "100x64x512x512x1", "1024x16x768x768x1"]
CASES = {  # of `rnnx bench`, with their shapes, the quickest first
    "lstm": LAYERS,
    "custom": LAYERS,
    "bf16": LAYERS,
    "mamba": ["64x4x256x16", "512x8x1536x16"],
    "scan": ["64x4x256x16", "512x8x1536x16"],
    "deltanet": ["64x4x2x32", "512x8x8x64"],
    "attention": ["10x8x12x96", "30x32x40x256"],
    "bridge": LAYERS[:1],
    "captured_lengths": ["20x8x16x32x1"],
}
STANDARD = ("lstm", "bf16")  # which a library may take
TESTS_SHARE = 0.45  # of the time
SLOW_SPEED = 1e9  # operations a second, which any card exceeds
TUNING_SHARE, SLOW_TUNING_SHARE = 0.3, 0.03  # of a job's time, for each of the autotuner's choices


class Report:
    def __init__(self, file):
        self.file, self.faults, self._lock = file, 0, threading.Lock()

    def say(self, text, fault=False):
        with self._lock:
            self.faults += fault
            for target in (self.file, sys.stdout):
                print(text, file=target, flush=True)


def describe(report, deadline):
    """The device's spec, its other paths and a guess at its speed, or None if it does not work."""
    child, found = Child("machine", [], deadline, PATIENCE), None
    for kind, text in child:
        if kind == "device":
            found = json.loads(text)
        else:
            report.say(text)
    if found is None:
        report.say(f"FAILED to open a device: {child.ending}\n{child.log}", fault=True)
    return found


def run_shard(report, arguments, deadline, patience):
    """Counts what became of a share of the tests. After a hang or a crash, a new process takes the rest."""
    counts, started = collections.Counter(), 0
    while time.monotonic() < deadline:
        child, test, before = Child("suite", [started, *arguments], deadline, patience), None, started
        for kind, text in child:
            if kind == "left":
                counts["not run"] = int(text)
            elif kind == "start":
                test, started = text, started + 1
            elif kind == "progress":
                continue
            elif kind == "broken":
                report.say(f"FAILED to collect {text}", fault=True)
            else:
                counts.update({kind: 1, "not run": -1})
                if kind == "failed":
                    report.say(f"FAILED {test}\n{text}", fault=True)
                test = None
        if child.out_of_time:
            report.say(f"The time ran out in {test or 'pytest itself'}.")
            break
        if test or (child.ending and started == before):
            counts.update({"failed": 1, "not run": -1} if test else {})
            report.say(f"FAILED {test or 'pytest itself'}: {child.ending or 'it exited'}\n{child.log}", fault=True)
        if started == before or not counts["not run"]:
            break
    return counts


def run_tests(report, spec, deadline, options, selection):
    def shard(number):
        return run_shard(report, [spec, number, options.jobs, *selection], deadline, options.patience)

    with ThreadPoolExecutor(options.jobs) as pool:
        counts = sum(pool.map(shard, range(options.jobs)), collections.Counter())
    report.say(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped", "not run")))


def benchmark_rounds(device, options):
    """Two lists of (case, shape, variables): every case's quickest shape, and then the others, the quickest first."""

    def shapes_of(case):
        own = CASES[case]
        return own if options.shapes is None else [s for s in options.shapes if s.count("x") == own[0].count("x")]

    jobs = [(case, shape, {}) for case in options.cases for shape in shapes_of(case)]
    for case in options.cases:
        if case in STANDARD:
            jobs += itertools.product([case], shapes_of(case), device["variants"])
    jobs.sort(key=lambda job: shapes_of(job[0]).index(job[1]))
    first = [job for job in jobs if job[1] == shapes_of(job[0])[0] and not job[2]]
    return first, [job for job in jobs if job not in first]


class Benchmark:
    """Runs jobs, each in a process of its own, and learns from them how much the device can do in the time."""

    def __init__(self, report, deadline, patience, first_speed):
        self._report, self._deadline, self._patience, self._first_speed = report, deadline, patience, first_speed
        self._speeds = {}  # each case's operations a second
        self._seconds = {}  # that its first job took, most of which go to building

    def run(self, jobs):
        for number, (case, shape, variables) in enumerate(jobs):
            self._report.say(" ".join(["\n" + case, shape, *(f"{name}={value}" for name, value in variables.items())]))
            left, needed = self._deadline - time.monotonic(), self._seconds.get(case, 0)
            if left <= needed:
                self._report.say("  Left out: there is no time for it.")
                continue
            share = 1.5 / (len(jobs) - number + 0.5) * left  # more than an even one: most jobs leave some over
            self._run_job(case, shape, variables, min(left, max(share, 2 * needed)))

    def _run_job(self, case, shape, variables, seconds):
        start, last = time.monotonic(), "nothing"
        speed = self._speeds.get(case, min(self._speeds.values(), default=self._first_speed))
        most_operations = speed * min(seconds, self._patience) / 2  # the other half is for building
        tuning_seconds = seconds * (TUNING_SHARE if speed > SLOW_SPEED else SLOW_TUNING_SHARE)
        arguments = [case, shape, most_operations, seconds, tuning_seconds]
        child = Child("benchmark", arguments, start + seconds, self._patience, variables)
        for kind, text in child:
            if kind == "speed":
                self._speeds[case] = max(self._speeds.get(case, 0), float(text))
            elif kind == "progress":
                last = text
            else:
                self._report.say(f"  {text}", fault=kind == "failed")
        self._seconds.setdefault(case, time.monotonic() - start)
        if child.out_of_time:
            self._report.say(f"  Its time ran out after {seconds:.0f} s. It had last finished {last}.")
        elif child.ending:
            self._report.say(f"  FAILED: {child.ending}. It had last finished {last}.\n{child.log}", fault=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.report", description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report.txt"))
    parser.add_argument("--seconds", type=float, default=530, help="for everything (default: 530)")
    parser.add_argument("--patience", type=float, default=PATIENCE, help="seconds of silence that are a hang")
    parser.add_argument("--jobs", type=int, default=min(4, ((os.cpu_count() or 1) + 1) // 2), help="processes of tests")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--shapes", nargs="*", help="for the cases that have so many sizes, in place of their own")
    options, selection = parser.parse_known_args()
    start = time.monotonic()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("RNNX_CACHE_DIR", cache)  # so that every trial and every timing is made afresh
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or PyTorch on the CPU spins beside a device's threads
        report = Report(file)
        report.say("# Machine\n")
        if device := describe(report, start + options.seconds):
            report.say("\n# Tests\n")
            run_tests(report, device["spec"], start + TESTS_SHARE * options.seconds, options, selection)
            report.say("\n# Benchmark: training steps, as in `rnnx bench`")
            benchmark = Benchmark(report, start + options.seconds, options.patience, device["speed"])
            for jobs in benchmark_rounds(device, options):
                benchmark.run(jobs)
        report.say(f"\n# The end: {report.faults} failures in {time.monotonic() - start:.0f} s. See {options.out}.")
    return int(report.faults > 0)


if __name__ == "__main__":
    sys.exit(main())
