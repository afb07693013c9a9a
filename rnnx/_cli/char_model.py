"""The character model, and how a file describes it."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from rnnx import _files, nn

CELLS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}


@dataclass(frozen=True)
class Architecture:
    vocabulary: str
    cell: str = "lstm"
    hidden: int = 128
    layers: int = 2
    embedding: int = 64
    dropout: float = 0.0

    def build(self) -> nn.Sequencer:
        return nn.Sequencer(
            nn.Embedding(len(self.vocabulary), self.embedding),
            CELLS[self.cell](self.embedding, self.hidden, self.layers, dropout=self.dropout),
            nn.Dropout(self.dropout),
            nn.Linear(self.hidden, len(self.vocabulary)),
        )

    def to_extra(self) -> dict[str, Any]:
        return {"char_model": asdict(self)}


def read_model(path: _files.PathLike) -> tuple[Architecture, _files.Contents]:
    contents = _files.read(path)
    try:
        architecture = Architecture(**contents.extra["char_model"])
        if architecture.cell not in CELLS:
            raise KeyError(architecture.cell)
    except (KeyError, TypeError):
        raise ValueError(
            f"{path} is an rnnx file, but not a character model from `rnnx train`. Open it with rnnx.load."
        ) from None
    return architecture, contents
