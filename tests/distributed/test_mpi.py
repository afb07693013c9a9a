"""Jobs under a real mpiexec."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rnnx
from rnnx import _files
from rnnx.backends import cuda
from rnnx.backends.runtime import placement
from tests.cli.test_commands import SENTENCE, SMALL, final_loss, weights
from tests.distributed import ranks
from tests.helpers import assert_close, environment, need, python

TRAIN = f"train text {SMALL} --batch 7".split()


@pytest.fixture
def mpiexec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(SENTENCE * 60)
    launcher = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    need("mpi", launcher)

    def run(*programs):
        """One rank for each (backend, arguments)."""
        command = [launcher]
        for backend, arguments in programs:
            command += ["-n", "1", "env", f"RNNX_BACKEND={backend}", sys.executable, *map(str, arguments), ":"]
        return subprocess.run(command[:-1], env=environment(), capture_output=True, text=True, timeout=120)

    return run


def alone(*options):
    result = python("-m", "rnnx", *TRAIN, "--out", "alone", *options)
    return final_loss(result.stdout), weights("alone")


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("backends", [["numpy"] * 2, ["numpy"] * 3, ["numpy", "opencl"]], ids="+".join)
def test_ranks_give_the_single_processs_weights(mpiexec, backends, request):
    if "opencl" in backends:
        request.getfixturevalue("opencl")
    result = mpiexec(*((backend, [ranks.__file__, "record", "."]) for backend in backends))
    assert result.returncode == 0, result.stderr
    want, found = ranks.train(rnnx.distributed.init()), [np.load(f"{rank}.npz") for rank in range(len(backends))]
    for got in found:
        assert_close([got[name] for name in want], list(want.values()), 1e-5)
    first, second = found[:2]
    assert [got["backend"] for got in found] == backends
    assert (first["initial"] == second["initial"]).all() and (first["dropped"] != second["dropped"]).any()
    cores = np.concatenate([got["cores"] for got in found]).tolist()
    assert len(cores) == max(len(backends), len(set(cores)))


@pytest.mark.slow
def test_train_gives_the_single_processs_loss_and_only_rank_0_speaks(mpiexec):
    result = mpiexec(*[("numpy", ["-m", "rnnx", *TRAIN, "--batches", 40])] * 2)
    assert final_loss(result.stdout) == pytest.approx(alone("--batches", 40)[0], abs=1e-3), result.stderr
    assert result.stdout.count("text:") == 1 and [p.name for p in Path().glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault, message", [("raises", r"rank 1: .*ZeroDivisionError"), ("dies", "(?i)kill"), ("stopped", "Stopped after")]
)
def test_a_fault_ends_the_job_and_other_ranks_resume_it(mpiexec, fault, message):
    options = [*TRAIN, "--batches", 20, "--save-every", 0, "--resume"]
    result = mpiexec(*[("numpy", [ranks.__file__, fault, *options])] * 2)
    assert result.returncode and re.search(message, result.stdout + result.stderr, re.DOTALL)
    assert _files.read("model.safetensors").extra["training"]["updates"] in (8, 9, 10)
    result = mpiexec(*[("numpy", ["-m", "rnnx", *options])] * 3)
    assert "resuming" in result.stdout, result.stderr
    assert_close(weights("model.safetensors"), alone("--batches", 20)[1], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "first, second, message",
    [
        ([ranks.__file__, "unlike"], None, "same model, but rank 0 has"),
        ([ranks.__file__, "leaves"], None, "to (average gradients|end its program), but rank"),
        (["-m", "rnnx", *TRAIN], ["-m", "rnnx", "train", "text", *TRAIN[1:]], "same text, but rank 0 has 2,700"),
        (["-m", "rnnx", *TRAIN], ["-m", "rnnx", *TRAIN, "--hidden", 5], "same model.*hidden=24.*hidden=5"),
    ],
)
def test_ranks_that_differ_are_refused(mpiexec, first, second, message):
    result = mpiexec(("numpy", first), ("numpy", second or first))
    assert result.returncode and re.search(message, result.stderr) and not list(Path().glob("*.safetensors"))


def test_a_launcher_without_mpi4py_is_refused(mpiexec):
    code = "import sys; sys.modules['mpi4py'] = None; from rnnx._cli.main import main; sys.exit(main())"
    result = mpiexec(*[("numpy", ["-c", code, *TRAIN])] * 2)
    assert result.returncode and "mpi extra" in result.stderr and "Traceback" not in result.stderr
    assert not list(Path().glob("*.safetensors"))


def test_without_a_launcher_the_world_is_one_and_mpi_is_not_loaded():
    result = python("-c", "import rnnx, sys; print(rnnx.distributed.init(), 'mpi4py' in sys.modules)")
    assert result.stdout == "World(rank=0, size=1) False\n"


@pytest.mark.parametrize("local_rank, choice, number", [(0, "", 0), (1, "", 1), (4, "", 1), (1, "0", 0), (1, "big", 2)])
def test_each_rank_takes_its_own_card_unless_one_is_named(monkeypatch, local_rank, choice, number):
    monkeypatch.setattr(placement, "local_rank", local_rank)
    monkeypatch.setattr(cuda.driver, "cards", lambda: ["Big", "Small", "Big"])
    monkeypatch.setattr(cuda, "_open", lambda number: number)
    assert cuda.select(choice) == number
