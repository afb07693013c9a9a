"""Races and stray accesses. Oclgrind exits with 0 after finding them, so its output is what counts."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import environment, need

pytestmark = pytest.mark.slow

# The pool rounds sizes up, which would hide an access just past an array's end.
START = """
import numpy as np, rnnx
from rnnx.backends.codegen.cpu import loop as cpu_loop
from tests import helpers, workload
device = rnnx.device()
device.limits = device.limits._replace(wake_macs=50, wake_elements=50)  # so that even this work is shared
device.allocate = lambda size, dtype: device._cl.Buffer(device._context, 1, max(1, size) * dtype.itemsize)
"""
TRAIN = """
got = workload.train(**{sizes})
with rnnx.use("numpy"):
    helpers.assert_close(got, workload.train(**{sizes}))
print("agreed")
"""
OVERRUN = "rnnx.Tensor._wrap(rnnx.ones(3)._array.view((4,), (1,))).exp().numpy()"


def oclgrind(code, schedule, *options):
    need("oclgrind", shutil.which("oclgrind"))
    variables = environment(RNNX_BACKEND="opencl:oclgrind", RNNX_CL_SCHEDULE=schedule)
    command = ["oclgrind", "--data-races", *options, sys.executable, "-c", START + code]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    "candidate, options, sizes",
    [
        ("cpu", ["--compute-units", "3"], {"hidden": 19, "rows": 7}),
        ("block-persistent, 1 row", [], {"hidden": 8, "steps": 3}),
        pytest.param("block-persistent, 4 rows", [], {"hidden": 9, "steps": 3}, marks=pytest.mark.exhaustive),
        ("per-step", ["--local-mem-size", "3072", "--max-wgsize", "32"], {"hidden": 18, "steps": 3}),
    ],
)
def test_training_has_no_race_and_no_stray_access(candidate, options, sizes):
    schedule, prefer = ("cpu", "") if candidate == "cpu" else ("gpu", f"device.schedule.preferred = {candidate!r}")
    result = oclgrind(prefer + TRAIN.format(sizes=sizes), schedule, *options)
    reports = re.sub(r"\d+ warnings? generated.\n", "", result.stderr)  # the compiler's, about loops left rolled
    assert (result.stdout, reports) == ("agreed\n", "")


@pytest.mark.exhaustive
@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_a_convolution_and_ctc_have_no_race_and_no_stray_access(schedule):
    transposing = "from rnnx.backends.thresholds import cpu\ncpu.MIN_TRANSPOSE_ELEMENTS = 1"
    result = oclgrind(transposing + TRAIN.format(sizes={}).replace("train", "recognise"), schedule)
    assert (result.stdout, re.sub(r"\d+ warnings? generated.\n", "", result.stderr)) == ("agreed\n", "")


@pytest.mark.parametrize(
    "schedule, strategy, parts",
    [
        ("gpu", "block-persistent", 1),
        pytest.param("gpu", "per-step", 1, marks=pytest.mark.exhaustive),
        pytest.param("gpu", "per-step", 3, marks=pytest.mark.exhaustive),
        pytest.param("cpu", "", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_matrices_and_attention_have_no_race_and_no_stray_access(schedule, strategy, parts):
    forced = f"""
import pytest
from tests.backends.codegen.gpu import loops
loops.split_rows(pytest.MonkeyPatch(), {parts})
device.schedule.preferred = {strategy!r}
"""
    code = forced + TRAIN.format(sizes={"steps": 3, "rows": 2}).replace("train", "remember")
    result = oclgrind(code, schedule, "--max-wgsize", "32")
    assert (result.stdout, re.sub(r"\d+ warnings? generated.\n", "", result.stderr)) == ("agreed\n", "")


@pytest.mark.parametrize(
    "cell, sizes",
    [
        ("Mamba", (13, 7)),
        *(pytest.param(cell, (2, 18), marks=pytest.mark.exhaustive) for cell in ("DeltaNet", "mLSTM", "rwkv7")),
    ],
)
def test_a_state_in_registers_has_no_race_and_no_stray_access(cell, sizes):
    code = f"""
from tests.backends.codegen.gpu import matrices
device.schedule.preferred = "register-resident"
assert all(matrices.resident_plans(device, loop) for loop in matrices.loops_of({cell!r}, *{sizes}))
helpers.assert_close(*(matrices.train(each, {cell!r}, {sizes}, [2, 3]) for each in (device, "numpy")))
print("agreed")
"""
    result = oclgrind(code, "gpu", "--max-wgsize", "32")
    assert (result.stdout, re.sub(r"\d+ warnings? generated.\n", "", result.stderr)) == ("agreed\n", "")


@pytest.mark.exhaustive
def test_warps_that_merge_their_sums_have_no_race():
    code = """
from tests.backends.codegen.gpu import matrices
device.schedule.preferred = "register-resident"
plans = matrices.resident_plans(device, matrices.loops_of("DeltaNet", 1, 30)[1])
assert min(plans, key=lambda plan: plan.cycles(1)).core.layout.exports.merged
helpers.assert_close(*(matrices.train(each, "DeltaNet", (1, 30), [2, 4]) for each in (device, "numpy")))
print("agreed")
"""
    result = oclgrind(code, "gpu", "--max-wgsize", "128")
    assert (result.stdout, re.sub(r"\d+ warnings? generated.\n", "", result.stderr)) == ("agreed\n", "")


def test_teams_of_cores_make_no_stray_access():
    """On one thread, since the race detector does not know that atomic flags order what groups do."""
    teams = "cpu_loop.CpuLoop.team_size = lambda *args: 2"
    result = oclgrind(teams + TRAIN.format(sizes={"rows": 3}), "cpu", "--compute-units", "4", "--num-threads", "1")
    assert result.stdout == "agreed\n" and "Invalid" not in result.stderr


def test_a_stray_access_would_be_reported():
    assert "Invalid read" in oclgrind(OVERRUN, "gpu").stderr
