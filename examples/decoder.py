"""A PyTorch model that says a word backwards. Its decoder is a `scan`, which stops once each row has ended.

    python examples/decoder.py

The words are made up. The same step is trained on the true letters, and then fed its own.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn

import rnnx

LETTERS, LONGEST = 12, 8
END = 0  # which also starts the decoder, and pads


def invent(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Words and their reversals, as (count, LONGEST + 1), and the words' lengths."""
    lengths, places = torch.randint(1, LONGEST + 1, (count, 1)), torch.arange(LONGEST + 1)
    words = torch.randint(1, LETTERS, (count, LONGEST + 1)).masked_fill(places >= lengths, END)
    return words, words.gather(1, (lengths - 1 - places) % (LONGEST + 1)), lengths[:, 0]


class State(NamedTuple):
    hidden: Tensor  # (batch, hidden)
    letter: Tensor  # (batch,): the last that was said


class Reverser(nn.Module):
    def __init__(self, hidden: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LETTERS, 16)
        self.encoder, self.decoder = nn.GRUCell(16, hidden), nn.GRUCell(16, hidden)
        self.read = nn.Linear(2 * hidden, LETTERS)

    def encode(self, words: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        def step(hidden: Tensor, letter: Tensor) -> tuple[Tensor, Tensor]:
            hidden = self.encoder(self.embedding(letter), hidden)
            return hidden, hidden

        start = torch.zeros(len(words), self.encoder.hidden_size)
        return rnnx.interop.scan(step, start, words, lengths=lengths, batch_first=True)

    def forward(self, words: Tensor, lengths: Tensor, targets: Tensor | None = None) -> Tensor:
        """With targets, each step's logits. Without, the letters that it says, which are END after a row's last."""
        summary, memory = self.encode(words, lengths)

        def step(state: State, target: Tensor | None) -> tuple[State, Tensor]:
            hidden = self.decoder(self.embedding(state.letter), state.hidden)
            weights = torch.einsum("bsh,bh->bs", memory, hidden).masked_fill(words == END, -torch.inf).softmax(-1)
            logits = self.read(torch.cat([hidden, torch.einsum("bs,bsh->bh", weights, memory)], -1))
            if target is not None:
                return State(hidden, target), logits
            letter = logits.argmax(-1)
            return State(hidden, letter), letter

        start = State(summary, torch.full_like(lengths, END))
        steps = 200 if targets is None else None  # a limit: the work ends soon after the last row does
        _, said = rnnx.interop.scan(
            step, start, targets, steps=steps, until=lambda state: state.letter == END, batch_first=True
        )
        return said


def share_exact(model: Reverser) -> float:
    words, targets, lengths = invent(500)
    with torch.no_grad():
        said = model(words, lengths)
    return (said[:, : LONGEST + 1] == targets).all(1).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=500)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = Reverser()
    adam, untrained = torch.optim.Adam(model.parameters(), lr=5e-3), share_exact(model)
    for _ in range(args.updates):
        words, targets, lengths = invent(64)
        is_live = torch.arange(LONGEST + 1) <= lengths[:, None]
        adam.zero_grad()
        nn.functional.cross_entropy(model(words, lengths, targets)[is_live], targets[is_live]).backward()
        adam.step()

    words, _, lengths = invent(3)
    print(rnnx.explain(model, words, lengths))
    for word, said in zip(words, model(words, lengths), strict=True):
        print(*("".join(chr(ord("a") + letter - 1) for letter in row[row != END].tolist()) for row in (word, said)))
    print(f"exactly right: {share_exact(model):.3f} of the words, against {untrained:.3f} untrained")


if __name__ == "__main__":
    main()
