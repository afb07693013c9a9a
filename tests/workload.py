"""A small training job that launches every kind of kernel, on sizes that fit no tile."""

import numpy as np

import rnnx
from examples.cells import AttentionDecoder, GatedDeltaNet, MinimalGated
from rnnx import nn, optim
from tests.helpers import array, flatten, gradients


def train(hidden=19, rows=5, steps=4, layer_norm=True):
    """One update on the default device. Returns the loss, the likeliest tokens, the gradients and the new weights."""
    rnnx.manual_seed(0)
    tokens = np.random.default_rng(0).integers(0, 11, (steps + 1, rows))
    live = np.arange(steps)[:, None] < steps - np.arange(rows) % steps
    model = nn.Sequencer(
        nn.Embedding(11, 7),
        nn.LSTMCell(7, hidden),
        MinimalGated(hidden, hidden),
        nn.GRUCell(hidden, 5, layer_norm=layer_norm, activation="softsign"),
        nn.Dropout(0.2),
        nn.Linear(5, 11),
    )
    logits = model(tokens[:-1], mask=live)[0]
    loss = nn.cross_entropy(logits, tokens[1:], mask=live)
    loss.backward()
    optim.clip_grad_norm_(model.parameters(), 0.1)
    optim.Adam(model.parameters(), lr=0.05, eps=1e-3).step()  # a smaller eps would magnify a tiny gradient's rounding
    likeliest = logits.detach().reshape(-1).topk(20).values
    return [tensor.numpy() for tensor in (loss, likeliest, *(p.grad for p in model.parameters()), *model.parameters())]


def recognise():
    """CTC after two convolutions, on rows with no label, repeated ones, too many, and a whole vector of them."""
    rnnx.manual_seed(0)
    convolution, x = nn.Conv1d(3, 5, 3, stride=2, padding=1), rnnx.randn(4, 3, 45, requires_grad=True)
    depthwise = nn.Conv1d(5, 5, 3, padding=1, groups=5)
    targets = [[1, 2] * 8, [3] * 16, [4] * 16, [-1] * 16]
    log_probs = depthwise(convolution(x)).permute(2, 0, 1).log_softmax(-1)
    loss = nn.ctc_loss(log_probs, targets, [23, 11, 4, 9], [16, 3, 3, 0], zero_infinity=True)
    loss.backward()
    return [tensor.numpy() for tensor in (loss, x.grad, convolution.weight.grad, depthwise.weight.grad)]


class Chooser(nn.Cell):
    """It embeds its largest unit, and mixes its units in a fixed order."""

    def __init__(self, width):
        super().__init__(state_size=width)
        self.embedding = nn.Embedding(width, width)

    def forward(self, x, h):
        return (self.embedding((x + h).argmax(-1)) + x + h[:, [0, 0, *range(x.shape[1] - 2)]]).tanh()


def remember(steps=4, rows=3):
    """Cells that have a matrix for each head, attend, and embed their own choice, with gaps and resets."""
    rnnx.manual_seed(0)
    model = nn.Sequencer(GatedDeltaNet(5, 36, heads=2), AttentionDecoder(36, 7), Chooser(14))
    x, memory = (rnnx.randn(*shape, requires_grad=True) for shape in ((steps, rows, 5), (rows, 9, 7)))
    order = np.arange(steps * rows).reshape(steps, rows)
    context = {"memory": memory, "padding": np.arange(9) > 3 + np.arange(rows)[:, None]}
    y, state = model(x, mask=order % 5 != 3, reset=order == 7, context=context)
    return [*map(array, flatten([y, state])), *gradients([y, state], [x, memory, *model.parameters()])]


def sources(device, job=train, **sizes):
    """(name, text) of each program that a job builds on a device that has built none yet. None is run."""
    found = []

    def build(name, text, types, group):
        found.append((name, text))
        return lambda *arguments: None

    device.build = build
    with rnnx.use(device):
        job(**sizes)
    return found
