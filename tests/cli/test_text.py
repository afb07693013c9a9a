import gzip
import unicodedata

import pytest

from rnnx._cli import text as reader

TEXT = "Zoë’s café\n\nΩμέγα, 漢字, 한국어, ệ and 🙂\n" * 3  # noqa: RUF001

FORMS = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
}


def read(*paths, encoding=None):
    ids, vocabulary = reader.read_text(list(map(str, paths)), encoding)
    assert list(vocabulary) == sorted(set(vocabulary))
    return "".join(vocabulary[i] for i in ids)


@pytest.mark.parametrize("block", [4, 5, 7, 1 << 18])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_to_save_a_text_reads_the_same(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(reader, "_BLOCK", block)
    (tmp_path / "text").write_bytes(FORMS[form])
    assert read(tmp_path / "text") == TEXT


def test_files_and_folders_are_read_in_order(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b", "sub/c", "a", ".hidden"):
        (tmp_path / name).write_text(name[-1])
    assert read(tmp_path, tmp_path / "a") == "abca"


def test_another_encoding_is_located_and_can_be_named(tmp_path):
    (tmp_path / "text").write_bytes("one\ncafé au lait".encode("cp1252"))
    with pytest.raises(ValueError, match=r"line 2, byte 7 \(0xe9\).*--encoding"):
        read(tmp_path / "text")
    assert read(tmp_path / "text", encoding="cp1252") == "one\ncafé au lait"
    with pytest.raises(ValueError, match="'hex'"):
        read(tmp_path / "text", encoding="hex")


@pytest.mark.parametrize(
    "data, message",
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not text"),
        (gzip.compress(b"abc" * 99)[:-9], "damaged gzip"),
        ("".join(map(chr, range(0x30000, 0x40000))).encode(), "65,535 different"),
    ],
    ids=["empty", "binary", "gzip", "vocabulary"],
)
def test_what_is_no_text_is_refused(tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "text")


def test_a_text_beyond_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "text", "wb") as file:
        file.truncate(reader.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="at most 4,294,967,296 bytes"):
        read(tmp_path / "text")
