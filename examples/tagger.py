"""A part-of-speech tagger: a bidirectional LSTM and a CRF, on sentences of unequal length.

    python examples/tagger.py TRAIN.conllu TEST.conllu

It reads Universal Dependencies treebanks. Without paths it makes up a small language.
"""

import argparse
import collections
import re

import conllu
import numpy as np
from rich.progress import track

import rnnx
from rnnx import data, nn, optim

Sentence = list[tuple[str, str]]  # (word, tag)
UNKNOWN = 1


def read(path: str) -> list[Sentence]:
    with open(path, encoding="utf-8-sig") as file:
        sentences = [[(t["form"], t["upos"]) for t in s if isinstance(t["id"], int)] for s in conllu.parse_incr(file)]
    return [sentence for sentence in sentences if sentence]


def invent(count: int, rng: np.random.Generator) -> list[Sentence]:
    """The same words are nouns after "the" and verbs after "we"."""
    phrases = [("the", "DET", "NOUN"), ("we", "PRON", "VERB")]
    picks = [rng.choice(phrases, rng.integers(1, 5)) for _ in range(count)]
    return [[w for word, tag, then in own for w in [(word, tag), (f"w{rng.integers(9)}", then)]] for own in picks]


def features(word: str) -> tuple[str, ...]:
    shape = re.sub(
        r"(.)\1+",
        r"\1",
        "".join("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word),
    )
    return word.lower(), word.lower()[-2:], word.lower()[-3:], shape


class Tagger(nn.Module):
    def __init__(self, sizes: list[int], tags: int) -> None:
        self.embeddings = nn.ModuleList(map(nn.Embedding, sizes, (64, 32, 32, 16)))
        lstm = nn.LSTM(144, 100, bidirectional=True)
        self.rest = nn.Sequencer(nn.Dropout(0.25), lstm, nn.Dropout(0.25), nn.Linear(200, tags))
        self.crf = nn.CRF(tags)
        for embedding in self.embeddings:
            embedding.weight.mul_(0.1)

    def forward(self, ids: np.ndarray, mask: np.ndarray) -> rnnx.Tensor:
        vectors = rnnx.cat([embed(ids[..., k]) for k, embed in enumerate(self.embeddings)], -1)
        return self.rest(vectors, mask=mask)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", metavar="CONLLU", help="the sentences to learn from, then those to score")
    parser.add_argument("--epochs", type=int, default=20)
    args, rng = parser.parse_args(), np.random.default_rng(0)
    if len(args.paths) not in (0, 2):
        parser.error("give two treebanks, or none")
    try:
        train, test = map(read, args.paths) if args.paths else (invent(100, rng), invent(50, rng))
    except (OSError, ValueError, KeyError, conllu.exceptions.ParseException) as error:
        parser.error(f"the treebanks must be CoNLL-U in UTF-8: {error}")
    if not (train and test):
        parser.error("a treebank holds no sentence")
    tagged = [pair for sentence in train for pair in sentence]
    vocabularies = [data.Vocabulary(column) for column in zip(*(features(word) for word, _ in tagged), strict=True)]
    tags = data.Vocabulary(tag for _, tag in tagged)

    def encode(sentence: Sentence) -> list[list[int]]:
        return [[*map(data.Vocabulary.__getitem__, vocabularies, features(w)), tags[tag]] for w, tag in sentence]

    rnnx.manual_seed(0)
    model, encoded = Tagger(list(map(len, vocabularies)), len(tags)), [np.array(encode(s)) for s in train]
    adam = optim.Adam(model.parameters())
    for epoch in track(range(args.epochs), "training"):
        adam.lr = 5e-3 * (1 - epoch / args.epochs)
        for numbers in data.batch_by_length(list(map(len, train)), 32, seed=rng):
            ids, mask = data.pad(encoded[number] for number in numbers)
            ids[rng.random(mask.shape) < 0.25, 0] = UNKNOWN  # so that it learns what to do with new words
            adam.zero_grad()
            losses = model.crf(model(ids, mask), ids[..., -1], mask=mask)
            (losses.sum() / mask.sum()).backward()
            adam.step()

    ids, mask = data.pad(map(encode, test))
    with rnnx.no_grad():
        right = model.crf.decode(model.eval()(ids, mask), mask=mask).numpy() == ids[..., -1]
    usual = dict(reversed([pair for pair, _ in collections.Counter(tagged).most_common()]))
    baseline = np.mean([usual.get(word, tags.tokens[2]) == tag for sentence in test for word, tag in sentence])
    print(f"accuracy {right[mask].mean():.4f}, most frequent tag {baseline:.4f}")


if __name__ == "__main__":
    main()
