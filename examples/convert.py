"""A PyTorch model, moved onto rnnx by one line. It is trained with that line and without, from the same seed.

    python examples/convert.py [--updates 100] [--steps 60]

The task is to say, at each step of a sequence of symbols, which symbol came three steps before.
"""

import argparse
import time

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnx

SYMBOLS, DELAY, BATCH, PADDING = 8, 3, 32, -1


class Tagger(nn.Module):
    """Plain PyTorch, which knows nothing of rnnx."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, 32)
        self.lstm = nn.LSTM(32, 64, num_layers=2, dropout=0.1, bidirectional=True, batch_first=True)
        self.out = nn.Linear(128, SYMBOLS)

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        packed = pack_padded_sequence(self.embed(tokens), lengths, batch_first=True, enforce_sorted=False)
        y, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=tokens.shape[1])
        return self.out(y)


def train(converts: bool, updates: int, steps: int) -> tuple[list[float], float]:
    """Returns the losses, and the median seconds of an update."""
    torch.manual_seed(0)
    model = Tagger()
    if converts:
        model = rnnx.interop.convert(model)
        print(rnnx.explain(model, torch.zeros(BATCH, steps, dtype=torch.long), torch.full((BATCH,), steps)))
    adam = torch.optim.Adam(model.parameters(), lr=5e-3)

    losses, seconds = [], []
    for _ in range(updates):
        tokens, lengths = torch.randint(SYMBOLS, (BATCH, steps)), torch.randint(DELAY + 1, steps + 1, (BATCH,))
        position = torch.arange(steps)
        targets = tokens.roll(DELAY, 1).masked_fill((position < DELAY) | (position >= lengths[:, None]), PADDING)

        start = time.perf_counter()
        loss = nn.functional.cross_entropy(model(tokens, lengths).mT, targets, ignore_index=PADDING)
        adam.zero_grad()
        loss.backward()
        adam.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return losses, sorted(seconds)[updates // 2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--steps", type=int, default=60, help="of the longest sequence")
    args = parser.parse_args()
    if args.updates < 1 or args.steps <= DELAY:
        parser.error(f"--updates must be at least 1, and --steps at least {DELAY + 1}")

    plain, plain_seconds = train(False, args.updates, args.steps)
    converted, converted_seconds = train(True, args.updates, args.steps)
    print(f"An update takes {1e3 * converted_seconds:.0f} ms converted, and {1e3 * plain_seconds:.0f} ms in PyTorch")
    print(f"Last loss: {converted[-1]:.5f} converted, {plain[-1]:.5f} in PyTorch, from {plain[0]:.5f}")


if __name__ == "__main__":
    main()
