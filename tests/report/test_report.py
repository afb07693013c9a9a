import re

import pytest

from tests.helpers import ROOT, python

pytestmark = [pytest.mark.double, pytest.mark.on("cuda")]


def report(tmp_path, *arguments, **variables):
    out = tmp_path / "report.txt"
    result = python("-m", "tests.report", "--out", out, "--jobs", 1, *arguments, cwd=ROOT, **variables)
    assert result.stdout == out.read_text() and "# The end" in result.stdout, result.stderr
    return result


def test_it_carries_on_past_a_failure_a_crash_and_a_hang(device, tmp_path):
    mishaps = ["tests/report/mishaps.py", "-k", "cuda and not cuda-"]
    result = report(tmp_path, *mishaps, "--patience", 4, "--shapes", RNNX_BACKEND=None)
    assert re.search(r"test_a_failure.*assert.*test_a_crash.*status -6.*test_a_hang.*hung", result.stdout, re.DOTALL)
    assert "1 passed, 3 failed, 0 skipped, 0 not run" in result.stdout and result.returncode == 1


@pytest.mark.parametrize(
    "case, candidate", [("lstm", "PERSIST_STATIC"), pytest.param("bf16", "tensor cores", marks=pytest.mark.exhaustive)]
)
def test_it_gives_every_candidates_time_and_the_ratio(device, tmp_path, case, candidate):
    result = report(
        tmp_path,
        "tests/report/mishaps.py",
        "-k",
        "success",
        "--cases",
        case,
        "--shapes",
        "2x2x3x5x1",
        RNNX_BACKEND=None,
    )
    assert result.returncode == 0 and f"ms  {candidate}" in result.stdout, result.stdout
    assert re.findall(r"(\w+) [\d.]+ ms, PyTorch's LSTM on cpu", result.stdout) == ["cudnn", "fused"]


def test_it_times_a_matrix_state_and_leaves_out_what_the_device_is_too_slow_for(device, tmp_path):
    cases = ["--cases", "mamba", "--shapes", "2x2x9x5", "8x2x90000000x5"]
    result = report(tmp_path, "tests/report/mishaps.py", "-k", "success", *cases, RNNX_BACKEND=None)
    assert result.returncode == 0, result.stdout
    assert re.search(r"ms  register-resident.*PyTorch's loop on cpu.*Left out", result.stdout, re.DOTALL)


@pytest.mark.parametrize("share, steps, batch", [(1, 200, 8), (0.3, 50, 8), (0.025, 8, 4)])
def test_a_slow_device_gets_fewer_steps_and_then_fewer_rows(device, share, steps, batch):
    from tests.report.benchmark import REPETITIONS, cases, fitted

    whole = REPETITIONS * cases.problem("lstm", (200, 8, 64, 64, 1)).operations()
    assert fitted("lstm", (200, 8, 64, 64, 1), share * whole) == (steps, batch, 64, 64, 1)


def test_without_a_gpu_it_says_so(device, tmp_path):
    result = report(tmp_path, RNNX_BACKEND="numpy")
    assert "is no GPU" in result.stdout and result.returncode == 1
