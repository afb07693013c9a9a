"""List the devices, with what a bug report needs."""

from __future__ import annotations

import argparse
import platform
import textwrap
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rnnx
from rnnx import nn, optim
from rnnx.backends import registry
from rnnx.backends.device import Device

_UPDATES = 3
_TOLERANCE = 1e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="train a little on each device, and compare with NumPy")


def _train(device: Device) -> tuple[list[NDArray[Any]], list[str]]:
    """How far a few updates on ragged rows move each weight, and the paths taken."""
    rng = np.random.default_rng(0)
    tokens, lengths = rng.integers(0, 11, (9, 5)), [8, 3, 0, 6, 8]
    with rnnx.use(device):
        rnnx.manual_seed(0)
        recurrent = nn.LSTM(7, 70, bidirectional=True), nn.GRUCell(140, 19, activation="softsign")
        model = nn.Sequencer(nn.Embedding(11, 7), *recurrent, nn.Dropout(0.1), nn.Linear(19, 11))
        before, sgd = model.state_dict(), optim.SGD(model.parameters(), lr=1)
        for _ in range(_UPDATES):
            sgd.zero_grad()
            logits, _ = model(tokens[:-1], lengths=lengths)
            nn.cross_entropy(logits, tokens[1:], mask=np.arange(8)[:, None] < lengths).backward()
            optim.clip_grad_norm_(model.parameters(), 1)
            sgd.step()
        paths = [record.path for record in rnnx.explain(model, tokens[:-1], lengths=lengths)]
    return [after - before[name] for name, after in model.state_dict().items()], paths


def _check(device: Device) -> tuple[bool, str]:
    try:
        moves, paths = _train(device)
    except rnnx.DeviceError as error:
        return False, f"check: FAILED. {error}"
    pairs = zip(moves, _train(rnnx.device("numpy"))[0], strict=True)
    error_size = np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs])
    found = f"{_UPDATES} updates ({', '.join(dict.fromkeys(paths))}) differ from NumPy's by {error_size:.1e}"
    if error_size <= _TOLERANCE:
        return True, f"check: passed; {found}"
    return False, f"check: FAILED; {found}. Do not train on it. Update its driver, and report this output."


def run(args: argparse.Namespace) -> int:
    print(f"rnnx {rnnx.__version__}, Python {platform.python_version()}, {platform.platform()}")
    failures = 0
    for entry in registry.listings():
        print(f"\n{entry.spec}  {entry.name}{'' if entry.device else '  [unusable]'}")
        print(textwrap.indent("\n".join(entry.notes), "    "), flush=True)
        if args.check and entry.device and entry.device is not rnnx.device("numpy"):
            passed, verdict = _check(entry.device)
            failures += not passed
            print(textwrap.indent(verdict, "    "))
    print(f"\ndefault: {rnnx.device()}")
    if advice := registry.advice():
        print(advice)
    return int(failures > 0)
