"""The published cells, each with its sizes and with what it reads."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.helpers import normal


def features(sizes, steps, batch):
    return normal(steps, batch, sizes[0])


def tokens(sizes, steps, batch):
    return np.random.default_rng(0).integers(sizes[0], size=(steps, batch))


def captions(sizes, steps, batch):
    return {"tokens": tokens(sizes[1:], steps, batch), "features": features(sizes, steps, batch)}


def timed(sizes, steps, batch):
    return {"features": features(sizes, steps, batch), "elapsed": np.exp(normal(steps, batch))}


SOURCE = {False: 7, True: 70}  # the length of a memory, at small and at full size


class Published(NamedTuple):
    module: str
    name: str
    small: tuple  # the constructor's arguments
    full: tuple
    inputs: Callable = features
    reads: str | None = None  # a memory, from its "context" or its "attributes"

    def sizes(self, full=False):
        return self.full if full else self.small

    def build(self, full=False, imported=importlib.import_module):
        """In rnnx, or with `with_torch.imported` in PyTorch."""
        return getattr(imported(self.module), self.name)(*self.sizes(full))

    def x(self, steps, batch, full=False):
        return self.inputs(self.sizes(full), steps, batch)

    def memory(self, batch, full=False):
        if not self.reads:
            return {}
        lengths = np.linspace(SOURCE[full], 2, batch).astype(int)
        padding = np.arange(SOURCE[full]) >= lengths[:, None]
        return {"memory": normal(batch, SOURCE[full], self.sizes(full)[1]) / 2, "padding": padding}


_FAMILIES = {
    "examples.cells.gated": [("MinGRU", (5, 19), (64, 1024)), ("SLSTM", (5, 19), (64, 128))],
    "examples.cells.state_space": [("Mamba", (5, 19, 3), (64, 256, 16)), ("LRU", (5, 19), (64, 256))],
    "examples.cells.matrix": [("MLSTM", (5, 21, 3), (64, 256, 4)), ("GatedDeltaNet", (5, 21, 3), (64, 256, 4))],
    "examples.cells.attention": [("AttentionDecoder", (5, 19), (64, 128), features, "context")],
    "examples.cells.liquid": [("CfC", (5, 19), (64, 128), timed)],
    "examples.cells.spiking": [("LIF", (5, 19), (64, 128))],
    "tests.published.state_spaces": [
        ("MambaBlock", (5, 11, 3), (64, 128, 16)),
        ("Mamba2", (5, 4, 3, 7), (64, 4, 64, 64)),
        ("S4D", (5, 3), (64, 32)),
        ("RGLRU", (15, 3), (256, 4)),
        ("LMU", (5, 11, 7), (64, 128, 64)),
    ],
    "tests.published.fast_weights": [
        ("LinearAttention", (5, 3, 7), (64, 4, 64)),
        ("GLA", (5, 3, 7), (64, 4, 64)),
        ("RetNet", (5, 3, 6), (64, 4, 64)),
        ("RWKV6", (21, 3), (128, 2)),
        ("RWKV7", (21, 3), (128, 2)),
        ("FastWeights", (5, 19), (64, 100)),
        ("Backpropamine", (5, 19), (64, 100)),
        ("Titans", (5, 7), (64, 64)),
    ],
    "tests.published.attention": [
        ("Luong", (5, 19), (64, 128), features, "attributes"),
        ("CrossAttention", (5, 15, 3), (64, 128, 4), features, "context"),
        ("LocationAware", (5, 11, SOURCE[False]), (64, 64, SOURCE[True]), features, "context"),
        ("GravesWindow", (5, 11, 3), (3, 64, 10), features, "context"),
        ("Monotonic", (5, 11, SOURCE[False]), (64, 64, SOURCE[True]), features, "context"),
    ],
    "tests.published.memories": [
        ("NTM", (5, 11, 7, 3), (9, 100, 128, 20)),
        ("StackRNN", (5, 11, 4, 3), (16, 64, 50, 8)),
        ("NeuralStack", (5, 11, 4), (16, 64, 40)),
        ("RelationalMemory", (5, 4, 2, 3), (40, 8, 4, 16)),
    ],
    "tests.published.chains": [
        ("CRFForward", (7,), (45,)),
        ("Viterbi", (7,), (45,)),
        ("InputOutputHMM", (5, 7), (16, 45)),
        ("Kalman", (2, 5), (3, 36)),
    ],
    "tests.published.neurons": [
        ("LTC", (5, 7), (32, 32)),
        ("ALIF", (5, 19), (64, 128)),
        ("GLIFR", (5, 7), (64, 128)),
        ("Kuramoto", (5, 7), (16, 48)),
    ],
    "tests.published.gated": [
        ("SLSTMHeads", (5, 3, 7), (64, 4, 64)),
        ("ONLSTM", (5, 7, 3), (64, 40, 10)),
        ("Mogrifier", (5, 11), (64, 128)),
        ("Highway", (5, 7), (64, 64)),
        ("EUNN", (5, 10), (64, 128)),
        ("SkipGRU", (5, 11), (64, 128)),
    ],
    "tests.published.generators": [
        ("VRNN", (5, 11, 3), (64, 128, 16)),
        ("RSSM", (5, 11, 3, 4), (64, 128, 32, 32)),
        ("ScheduledSampling", (13, 7), (1000, 128), tokens),
        ("Greedy", (5, 13, 7), (16, 1000, 128)),
        ("RTRBM", (5, 11), (88, 150)),
        ("Captioner", (5, 13, 7), (64, 1000, 128), captions),
    ],
}
PUBLISHED = {row[0]: Published(module, *row) for module, rows in _FAMILIES.items() for row in rows}
