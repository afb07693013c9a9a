"""That the benchmark compares like with like. No test looks at a time."""

import importlib.util
import json

import pytest

import rnnx
from rnnx._bench import cases, race
from rnnx._bench.cases import CASES, PEERS
from rnnx._bench.problem import Shape
from rnnx._bench.worker import Contender, Worker
from rnnx._cli.main import main
from rnnx._core.convert import host_array
from rnnx.optim._optimizer import Optimizer
from tests.helpers import library

pytestmark = pytest.mark.filterwarnings("ignore:.*runs step by step")
SHAPE = Shape(5, 3, 4, 6, 2)
INSTALLED = [name for name, needs in PEERS.items() if all(map(importlib.util.find_spec, needs))]


def small(case):
    problem = cases.problem(case, SHAPE[: CASES[case].sizes.count(" x ") + 1])
    return problem.tiny() if CASES[case].family == "converted" else problem  # anything smaller is left to PyTorch


def results(contender, case):
    problem = small(case)
    return list(map(host_array, problem.checked(cases.prepare(contender, problem, "cpu")[0])))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    "peer, case",
    [
        pytest.param(peer, case, marks=[pytest.mark.exhaustive] * (peer == "jax_remat" and case != "mamba"))
        for peer in INSTALLED
        for case in CASES
        if peer in CASES[case].peers
    ],
)
def test_a_peer_computes_what_rnnx_does(peer, case):
    assert race.agree(results("rnnx", case), results(peer, case), CASES[case].tolerance)


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("case", [case for case in CASES if getattr(small(case), "trains", True)])
def test_a_contender_that_skips_its_update_disagrees(case, monkeypatch):
    honest = results("rnnx", case)
    optimizer = library("torch").optim.SGD if CASES[case].needs == "torch" else Optimizer
    monkeypatch.setattr(optimizer, "step", lambda self: None)
    assert not race.agree(results("rnnx", case), honest, CASES[case].tolerance)


def test_a_shape_goes_only_to_the_cases_that_have_its_sizes(capsys, monkeypatch):
    raced = []
    monkeypatch.setattr(race, "race", lambda own, rivals, case, *rest: raced.append(case) or [])
    assert not main(["bench", "--shapes", str(SHAPE)]) and "lstm" in raced and "mamba" not in raced
    assert main(["bench", "mamba", "--shapes", str(SHAPE)])
    assert "mamba takes --shapes of steps x batch x channels x state" in capsys.readouterr().err


@pytest.mark.slow
def test_the_table_the_json_and_the_plot(capsys, tmp_path, monkeypatch):
    library("matplotlib")
    monkeypatch.setattr(race, "installed_peers", lambda device: [])
    assert not main(f"bench gru --shapes {SHAPE} --rounds 1 --seconds 0.001 --plot {tmp_path}/a.png --json".split())
    out, table = capsys.readouterr()
    (row,) = json.loads(out)["results"]
    assert list(row["peers"]) == ["stepwise", "numpy"] and row["path"] == "fused" and "GFLOP/s" in table
    assert row["ratio"] == min(peer["ms"] for peer in row["peers"].values()) / row["ms"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_contenders_that_disagree_are_not_timed(monkeypatch):
    def ready(self, wait=Worker.wait_until_ready):
        wait(self)
        self.results[0] += 0.01 * (self.name == "rnnx")

    monkeypatch.setattr(Worker, "wait_until_ready", ready)
    with pytest.raises(ValueError, match="rnnx and numpy disagree"):
        race.race([Contender("rnnx", "numpy")], [Contender("numpy", "numpy")], "infer", SHAPE, 1, 0.001)


@pytest.mark.on("cuda")
def test_a_card_has_a_row_for_each_path_and_pytorch_on_that_card(device):
    own, rivals = race.contenders(rnnx.device(), ["torch"], "lstm")
    assert [dict(c.variables) for c in own] == [{}, {"RNNX_CUDNN": "0"}] and rivals == [Contender("torch", "cuda:0")]
    kept = rnnx.ones(1 << 20)
    assert device.held_bytes() >= 4 * len(kept)
