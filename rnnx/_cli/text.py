"""Reading text as people save it, into one small integer for each character."""

from __future__ import annotations

import codecs
import contextlib
import gzip
import itertools
import sys
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnnx._cli.destination import same_file

MAX_BYTES = 2**32
MAX_CHARACTERS = 2**16 - 1  # distinct ones
_BLOCK = 1 << 18

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Text(NamedTuple):
    ids: NDArray[np.uint16]
    vocabulary: str  # in order of code points

    def fingerprint(self) -> int:
        return zlib.crc32(self.ids.data, zlib.crc32(self.vocabulary.encode()))


def normalise(text: str) -> str:
    """One spelling for line ends and accents."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", ""))


def _too_large(what: object) -> ValueError:
    return ValueError(f"A text may have at most {MAX_BYTES:,} bytes; {what} has more. Train on a part of it.")


def _is_output(file: Path, chart: Path | None) -> bool:
    """Whether a file in a folder of texts is a model, or the `chart` that an earlier run drew."""
    with open(file, "rb") as stream:
        if stream.read(9)[4:] == b"\0\0\0\0{":  # how a safetensors file begins, after its header's length
            return True
    if chart is None or not same_file(file, chart):
        return False
    drawing = file.read_bytes()
    return b"\0" in drawing or b"matplotlib" in drawing.lower()


def text_files(paths: Sequence[str], chart: Path | None = None) -> list[Path | None]:
    """None is standard input. A folder stands for the texts in it that are not hidden, in order of name."""
    files: list[Path | None] = []
    for name in paths:
        path = Path(name)
        if name == "-":
            files.append(None)
        elif path.is_dir():
            inside = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
            files += sorted(p for p in inside if p.is_file() and not _is_output(p, chart))
        elif path.exists():
            files.append(path)
        else:
            raise ValueError(
                f"The text {name} does not exist. Give a file or a folder, or nothing for a built-in text."
            )
    if sum(file.stat().st_size for file in files if file) > MAX_BYTES:
        raise _too_large(", ".join(paths))
    return files


def _blocks(stream: IO[bytes] | gzip.GzipFile, name: str) -> Iterator[bytes]:
    for total in itertools.count(0, _BLOCK):
        try:
            block = stream.read(_BLOCK)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{name} is a damaged gzip file ({error}). Compress or download it again.") from None
        if not block:
            return
        if total >= MAX_BYTES:
            raise _too_large(name)
        yield block


def _decode(blocks: Iterator[bytes], name: str, encoding: str | None) -> Iterator[str]:
    first = next(blocks, b"")
    guessed = encoding is None
    encoding = encoding or next((codec for mark, codec in _MARKS.items() if first.startswith(mark)), "utf-8")
    binary = ValueError(
        f"{name} is not text: it holds zero bytes. If it is UTF-16 without a byte-order mark, pass "
        "--encoding utf-16-le or utf-16-be."
    )
    if guessed and encoding == "utf-8" and b"\0" in first:
        raise binary
    decoder, seen, line = codecs.getincrementaldecoder(encoding)(), 0, 1
    for block in itertools.chain([first], blocks, [b""]):
        seen += len(block)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise ValueError(
                f"{name} is not valid {encoding} at line {line}, byte {seen - len(error.object) + error.start} "
                f"(0x{error.object[error.start]:02x}). Name its encoding, as in --encoding cp1252."
            ) from None
        if "\0" in text:
            raise binary
        line += text.count("\n")
        yield text


def _read(file: Path | None, encoding: str | None) -> Iterator[str]:
    """Normalised text, in parts."""
    name, held = str(file or "standard input"), ""
    with contextlib.ExitStack() as stack:
        stream: Any = sys.stdin.buffer if file is None else stack.enter_context(open(file, "rb"))
        if stream.peek(2)[:2] == b"\x1f\x8b":
            stream = stack.enter_context(gzip.open(stream))
        for text in _decode(_blocks(stream, name), name, encoding):
            # Hold back the last character, since the next block may add an accent or a line feed to it.
            text = normalise(held + text.removesuffix("\r")) + "\r" * text.endswith("\r") if text else held
            cut = len(text) - 1
            while cut > 0 and unicodedata.combining(text[cut]):
                cut -= 1
            yield text[: max(cut, 0)]
            held = text[max(cut, 0) :]
    yield normalise(held)


def _number(parts: Iterable[str]) -> Text:
    """No more than one part is ever held as a string."""
    table = np.full(sys.maxunicode + 1, MAX_CHARACTERS, np.uint16)  # ids in order of arrival
    points: list[int] = []
    ids = bytearray()
    for part in parts:
        codes = np.frombuffer(part.encode("utf-32-le"), "<u4")
        new = np.unique(codes[table[codes] == MAX_CHARACTERS])
        if len(points) + len(new) > MAX_CHARACTERS:
            raise ValueError(
                f"A text may have at most {MAX_CHARACTERS:,} different characters; this one has more. "
                "Check its --encoding, or remove the rare ones."
            )
        table[new] = np.arange(len(points), len(points) + len(new))
        points += new.tolist()
        ids += table[codes].tobytes()
    ranks, numbered = np.argsort(np.argsort(points)).astype(np.uint16), np.frombuffer(ids, np.uint16)
    for start in range(0, len(numbered), _BLOCK):
        numbered[start : start + _BLOCK] = ranks[numbered[start : start + _BLOCK]]
    return Text(numbered, "".join(map(chr, sorted(points))))


def read_text(paths: Sequence[str], encoding: str | None = None, chart: Path | None = None) -> Text:
    """The files one after another. Without any, the language reference that comes with Python."""
    if not paths:
        from pydoc_data.topics import topics

        return _number(normalise(topics[name]) for name in sorted(topics))
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding must name a text encoding, such as utf-8 or cp1252; got {encoding!r}.") from None
    text = _number(part for file in text_files(paths, chart) for part in _read(file, encoding))
    if not len(text.ids):
        raise ValueError(f"There is nothing to learn from: {', '.join(paths)} is empty. Give a text of some kilobytes.")
    return text
