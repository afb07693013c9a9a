"""That the benchmark compares like with like. No test looks at a time."""

import importlib.util
import json

import pytest

import rnnx
from rnnx._bench import ours, race
from rnnx._bench.peers import PEERS
from rnnx._bench.problem import Problem, Shape
from rnnx._bench.worker import Contender, Worker
from rnnx._cli.main import main
from tests.helpers import assert_close, library

SHAPE = Shape(5, 3, 4, 6, 2)
INSTALLED = [name for name, (_, needs, _) in PEERS.items() if all(map(importlib.util.find_spec, needs))]


@pytest.mark.parametrize("peer, case", [(peer, case) for peer in INSTALLED for case in PEERS[peer][2]])
def test_a_peer_computes_what_rnnx_does(peer, case):
    work, theirs = ours.prepare(Problem(case, SHAPE))[0], PEERS[peer][0](Problem(case, SHAPE), "cpu")
    assert_close([work(), work()], [theirs(), theirs()])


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
