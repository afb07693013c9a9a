"""Whole models of the kinds that people bring."""

import numpy as np

import rnnx
from rnnx import nn, optim
from tests.helpers import assert_close, normal, paths, standard_path


def train(model, loss, updates, lr):
    adam = optim.Adam(model.parameters(), lr=lr)
    for _ in range(updates):
        adam.zero_grad()
        loss().backward()
        adam.step()
    model.eval()


class Captioner(nn.Module):
    def __init__(self):
        embedding = nn.Embedding(12, 16, padding_idx=0)
        members = embedding, nn.Dropout(0.1), nn.LSTMCell(16, 24), nn.Linear(24, 16), nn.ReLU()
        self.words = nn.Sequencer(*members, mask_zero=True)
        self.image, self.dropout, self.output = nn.Linear(6, 16), nn.Dropout(0.1), nn.Linear(16, 12)
        self.output.weight = embedding.weight

    def forward(self, tokens, images):
        return self.output(self.dropout(self.words(tokens)[0] + self.image(images)))


def test_a_captioning_model_learns_with_its_lstm_fused(device):
    captions = np.array([[0, 0, 1, 3, 4, 2], [1, 5, 6, 7, 8, 2], [0, 1, 9, 6, 10, 2], [0, 0, 0, 1, 11, 2]]).T
    model, images, live = Captioner(), normal(4, 6), captions[:-1] != 0
    assert paths(model, captions[:-1], images) == [standard_path()]
    train(model, lambda: nn.cross_entropy(model(captions[:-1], images), captions[1:], mask=live), 80, 0.02)
    assert (model(captions[:-1], images).argmax(-1).numpy() == captions[1:])[live].all()


class Attending(nn.Cell):
    def __init__(self, hidden):
        super().__init__(state_size=hidden)
        self.cell, self.memory = nn.GRUCell(2 * hidden, hidden), None

    def forward(self, x, h):
        weights = (self.memory @ h.unsqueeze(-1)).softmax(1)  # (batch, source steps, 1)
        return self.cell(rnnx.cat([x, (weights * self.memory).sum(1)], -1), h)


class Translator(nn.Module):
    def __init__(self, vocabulary=6, hidden=24):
        self.encoder = nn.Sequencer(nn.Embedding(vocabulary, hidden), nn.BiSequencer(nn.GRUCell(hidden, hidden // 2)))
        self.decoder = nn.Sequencer(nn.Embedding(vocabulary, hidden), Attending(hidden), nn.Linear(hidden, vocabulary))

    def read(self, source):
        self.decoder[1].memory = self.encoder(source)[0].transpose(0, 1)

    def forward(self, source, target):
        self.read(source)
        return self.decoder(np.concatenate([0 * target[:1], target[:-1]]))[0]

    def beam_search(self, source, width):
        self.read(source[:, None])
        scores, beams, state = rnnx.zeros(1), np.zeros((1, 1), int), None
        for _ in source:
            logits, state = self.decoder.step(beams[:, -1], state)
            scores, best = (scores[:, None] + logits.log_softmax(-1)).reshape(-1).topk(width)
            rows, tokens = np.divmod(best.numpy(), logits.shape[1])
            beams, state = np.column_stack([beams[rows], tokens]), nn.select_state(state, rows)
            self.decoder[1].memory = self.decoder[1].memory[rows]
        return beams[:, 1:], scores


def test_a_decoder_with_attention_learns_and_a_beam_search_runs_on_it(device):
    model, source = Translator(), np.random.default_rng(0).integers(1, 6, (3, 12))
    assert paths(model, source, source[::-1]) == [standard_path(), standard_path(), "fused"]
    train(model, lambda: nn.cross_entropy(model(source, source[::-1]), source[::-1]), 60, 0.02)
    with rnnx.no_grad():
        beams, scores = model.beam_search(source[:, 0], 3)
        rescored = nn.cross_entropy(model(source[:, [0, 0, 0]], beams.T), beams.T, reduction="none").sum(0)
    assert beams[0].tolist() == source[::-1, 0].tolist()
    assert_close(scores, -rescored)
