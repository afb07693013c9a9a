"""Rewrites dates such as "Tue 3 march 1998" as 1998-03-03, with attention over a left-padded input and a beam search.

    python examples/dates.py [PAIRS.tsv]

A file has a source, a tab and a target on each line, in quotes or not. Without one, the dates are made up.
"""

import argparse
import collections
import csv
import datetime
import math
import unicodedata
import warnings
from pathlib import Path

import numpy as np
from rich.progress import track

import rnnx
from rnnx import Tensor, data, nn, optim

STYLES = ["%d %B %Y", "%B %d, %Y", "%a %d %b %Y", "%d.%m.%Y", "%m/%d/%Y", "%A, %B %d %Y", "%Y %b %d"]
END = "\n"  # which also starts the decoder
TITLE_LINES = 5


def read(path: str, encoding: str = "utf-8-sig", header: int = 0) -> list[tuple[str, str]]:
    """The pairs below the line `header`. A row is one line, and rows of one cell above the first pair are a title."""
    try:
        text = unicodedata.normalize("NFC", Path(path).read_text(encoding))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not {error.encoding}. Pass --encoding, such as cp1252 or utf-16") from None
    pairs = []
    for number, line in enumerate(text.split("\n")[header:], header + 1):
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter="\t", strict=True)) if cell.strip()]
        except csv.Error:
            raise ValueError(f"line {number} has a quote that does not end with its cell. Mend that line") from None
        if len(cells) == 2:
            pairs.append((cells[0], cells[1]))
        elif len(cells) == 1 and not pairs and number <= TITLE_LINES:
            warnings.warn(f"line {number} is taken as a title", stacklevel=2)
        elif cells:
            raise ValueError(f"line {number} needs a source, a tab and a target. Mend it, or see --header")
    return pairs


def invent(count: int, rng: np.random.Generator) -> list[tuple[str, str]]:
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(int(n)) for n in rng.permutation(36500)[:count]]
    return [(f"{day:{rng.choice(STYLES)}}".lower().removeprefix("0"), day.isoformat()) for day in days]


class Attend(nn.Cell):
    """Luong et al., 2015. The state asks the encoded source, and what it sees is fed to the next step."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(state_size=(hidden, hidden))
        self.gru, self.mix = nn.GRUCell(inputs + hidden, hidden), nn.Linear(2 * hidden, hidden)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor], context: dict) -> tuple[Tensor, Tensor]:
        fed, h = state
        h = self.gru(rnnx.cat([x, fed], -1), h)
        scores = rnnx.einsum("bsd,bd->bs", context["memory"], h) / math.sqrt(h.shape[1])
        weights = scores.masked_fill(context["padding"], -math.inf).softmax(-1)
        seen = rnnx.einsum("bs,bsd->bd", weights, context["memory"])
        return self.mix(rnnx.cat([seen, h], -1)).tanh(), h


class Translator(nn.Module):
    def __init__(self, letters: int, hidden: int) -> None:
        both_ways = nn.BiSequencer(nn.LSTMCell(32, hidden // 2))
        self.encoder = nn.Sequencer(nn.Embedding(letters, 32, padding_idx=0), both_ways)
        self.decoder = nn.Sequencer(nn.Embedding(letters, 32), Attend(32, hidden), nn.Linear(hidden, letters))

    def encode(self, sources: list[np.ndarray]) -> dict[str, Tensor]:
        """The decoder's context, which has the batch first."""
        tokens, mask = data.pad(sources, side="left")
        return {"memory": self.encoder(tokens, mask=mask)[0].transpose(0, 1), "padding": rnnx.tensor(~mask.T)}

    @rnnx.no_grad()
    def search(self, sources: list[np.ndarray], end: int, steps: int, beams: int) -> np.ndarray:
        """The likeliest target that it finds for each source, as (sources, steps + 1). Each has `beams` rows."""
        count, state = len(sources), None
        context = {name: part.repeat_interleave(beams, 0) for name, part in self.encode(sources).items()}
        written = rnnx.full((count * beams, 1), end)
        scores = rnnx.tensor([0.0] + [-math.inf] * (beams - 1)).repeat(count)  # at first its beams are all alike
        for step in range(steps):
            logits, state = self.decoder.step(written[:, -1], state, context=context)
            letters, gains = logits.shape[1], logits.log_softmax(-1)
            if step:  # what has ended goes on with `end`, at no cost
                gains = rnnx.where(written[:, -1:] == end, (rnnx.arange(letters) == end).log(), gains)
            best, choices = (scores[:, None] + gains).reshape(count, -1).topk(beams)
            parents = (choices // letters + beams * rnnx.arange(count)[:, None]).flatten()
            written = rnnx.cat([written[parents], (choices % letters).reshape(-1, 1)], 1)
            scores, state = best.flatten(), nn.select_state(state, parents)
        return written[::beams].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", metavar="PAIRS")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the file (default: UTF-8)")
    parser.add_argument("--header", type=int, default=0, metavar="LINE", help="of column names, if the file has them")
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--beams", type=int, default=4)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    try:
        pairs = read(args.path, args.encoding, args.header) if args.path else invent(20_000, rng)
    except (OSError, ValueError, LookupError) as error:
        parser.exit(1, f"{args.path}: {error}.\n")
    if args.beams < 1:
        parser.error(f"--beams must be at least 1; got {args.beams}")
    if len(pairs) < 10:
        parser.error(f"at least 10 pairs are needed; got {len(pairs)}")
    letters = data.Vocabulary(END + "".join(source + target for source, target in pairs))
    encoded = [
        (letters.encode(pairs[n][0]), letters.encode(END + pairs[n][1] + END)) for n in rng.permutation(len(pairs))
    ]
    test, train = encoded[: len(pairs) // 10], encoded[len(pairs) // 10 :]

    rnnx.manual_seed(0)
    model = Translator(len(letters), 128)
    adam = optim.Adam(model.parameters())
    for update in track(range(args.updates), "training"):
        adam.lr = 1e-2 * (1 - update / args.updates)
        sources, targets = zip(*(train[n] for n in rng.integers(len(train), size=64)), strict=True)
        tokens, mask = data.pad(targets)
        logits, _ = model.decoder(tokens[:-1], mask=mask[1:], context=model.encode(sources))
        adam.zero_grad()
        nn.cross_entropy(logits, tokens[1:], mask=mask[1:]).backward()
        optim.clip_grad_norm_(model.parameters(), 1)
        adam.step()

    sources, targets = zip(*test, strict=True)
    wanted, mask = data.pad(targets, batch_first=True)
    batches = [sources[first : first + 256] for first in range(0, len(sources), 256)]
    written = np.concatenate([model.search(batch, letters[END], wanted.shape[1] - 1, args.beams) for batch in batches])
    exact = ((written == wanted) | ~mask).all(1).mean()
    commonest = collections.Counter(tuple(target) for _, target in train).most_common(1)[0][0]
    print(repr("".join(letters.decode(sources[0]))), "->", "".join(letters.decode(written[0])).split(END)[1])
    print(f"exact {exact:.4f}, the commonest answer {np.mean([tuple(t) == commonest for t in targets]):.4f}")


if __name__ == "__main__":
    main()
