"""The cache on disk. It only ever saves time: a damaged entry or an unwritable folder is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("RNNX_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs  # only here, so that the GPU tests run in a bare checkout

    return platformdirs.user_cache_path("rnnx")


def _path(kind: str, key: str) -> Path:
    return folder() / kind / hashlib.sha256(key.encode()).hexdigest()


def read(kind: str, key: str) -> bytes | None:
    try:
        entry = _path(kind, key).read_bytes()
    except OSError:
        return None
    # Drivers crash on a damaged binary, so each entry starts with its checksum.
    checksum, data = entry[:_DIGEST_SIZE], entry[_DIGEST_SIZE:]
    return data if hashlib.sha256(data).digest() == checksum else None


def write(kind: str, key: str, data: bytes) -> None:
    """Entries appear by a rename, so processes that start together never see half of one."""
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "entry")
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(path)
