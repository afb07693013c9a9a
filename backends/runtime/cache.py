"""The cache on disk. It only ever saves time: a damaged entry or an unwritable folder is a miss."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size

# Why a kernel has to be built, as RNNX_DEBUG reports it.
ABSENT = "the cache has no build of this source by this compiler"
DAMAGED = "its entry in the cache is damaged, or does not load"


def folder() -> Path:
    if chosen := os.environ.get("RNNX_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    try:
        import platformdirs
    except ImportError:  # a bare checkout, as on a machine that is only borrowed for its GPU
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rnnx")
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


def why_missed(kind: str, key: str) -> str:
    """Why an entry could not be used."""
    path = _path(kind, key)
    if os.path.exists(path):
        return DAMAGED
    return ABSENT if can_write(path.parent) else f"the cache folder {folder()} cannot be written"


def write(kind: str, key: str, data: bytes) -> None:
    path = _path(kind, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        put(path, hashlib.sha256(data).digest() + data)


def put(path: Path, data: bytes) -> None:
    """Files appear by a rename, so processes that start together never see half of one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, "entry")
        draft.write_bytes(data)
        draft.replace(path)


def private_folder(kind: str, key: str) -> Path | None:
    """A folder for code that will be run, or None where another user could put something into it."""
    user = os.geteuid()
    try:
        path = _path(f"{kind}-{user}", key).resolve()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        own = path.parent.stat()
        if own.st_uid != user or own.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            return None
        for above in map(os.stat, path.parent.parents):
            if above.st_mode & stat.S_IWOTH and not above.st_mode & stat.S_ISVTX:  # anyone could swap the folder
                return None
        path.mkdir(mode=0o700, exist_ok=True)
    except OSError:
        return None
    return path


def can_write(folder: Path) -> bool:
    """Whether the folder can be written, or can be made if it does not exist."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def scratch_folder() -> str:
    """A folder that lasts as long as this process, whatever its forked children do."""
    folder, owner = tempfile.mkdtemp(prefix="rnnx-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return folder


def fallback_folder(variable: str, default: Path) -> dict[str, str]:
    """The variable that points a driver's cache at a temporary folder, if its default cannot be written."""
    if not (os.environ.get(variable) or can_write(default)):
        with contextlib.suppress(OSError):
            return {variable: scratch_folder()}
    return {}
