"""The host's time for an update, plain and captured, under the double with its kernels switched off.

Run it as `python -m tests.backends.cuda.host_time`. The figures include the double's own Python,
and none of CuPy's or CUDA's.
"""

import functools
import os
import time
import timeit

import numpy as np

import rnnx
from rnnx import nn, optim
from tests.backends.cuda import doubles
from tests.backends.cuda.card_double import machine

VOCABULARY, REPEATS = 65, 50


def milliseconds(layer, steps, batch):
    """Of a plain update and of a captured one."""
    model = nn.Sequencer(nn.Embedding(VOCABULARY, layer.input_size), layer, nn.Linear(layer.hidden_size, VOCABULARY))
    adam, tokens = optim.Adam(model.parameters()), np.random.default_rng(0).integers(0, VOCABULARY, (steps + 1, batch))

    def update(tokens, targets):
        adam.zero_grad()
        loss = nn.cross_entropy(model(tokens)[0], targets)
        loss.backward()
        optim.clip_grad_norm_(model.parameters(), 5)
        adam.step()
        return loss

    machine.computes = True
    update(tokens[:-1], tokens[1:])  # the trials need results
    machine.computes = False
    for function in (update, rnnx.capture(update)):
        call = functools.partial(function, tokens[:-1], tokens[1:])
        yield 1e3 * min(timeit.repeat(call, timer=time.process_time, number=REPEATS)) / REPEATS


if __name__ == "__main__":
    os.environ["RNNX_TUNE"] = "0"
    doubles.install()
    with rnnx.use("cuda"):
        for layer, steps, batch in [
            (nn.LSTM(16, 32), 20, 8),
            (nn.LSTM(64, 128, 2), 50, 50),
            (nn.LSTM(16, 32, peephole=True), 20, 8),
        ]:
            plain, captured = milliseconds(layer, steps, batch)
            print(f"{layer} on {steps} x {batch}: {plain:.2f} ms, captured {captured:.2f}: {captured / plain:.3f}")
