"""`save` and `load`: one safetensors file, never pickle. The format is in docs/reference/files.md."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import secrets
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from rnnx._core import Tensor
from rnnx.nn import Module
from rnnx.optim._optimizer import Optimizer

FORMAT = 1
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

PathLike = str | os.PathLike[str]
Arrays = dict[str, NDArray[Any]]


class Contents(NamedTuple):
    weights: Arrays
    optimizer: dict[str, Any] | None  # "kind", "param_groups" and "state"
    extra: dict[str, Any]


def _checksum(arrays: Arrays, document: str) -> str:
    total = zlib.crc32(document.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def _is_plain_array(value: Any) -> bool:
    """Whether it is an array that safetensors holds whole."""
    if not isinstance(value, np.ndarray) or np.ma.is_masked(value):
        return False
    return value.dtype.kind in "biuf" and value.dtype.itemsize <= 8


def _split_off(value: Any, path: list[str | int], arrays: Arrays, paths: dict[str, list[str | int]]) -> Any:
    """JSON data in which each array is null. The arrays go to `arrays`, and where they were to `paths`."""
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":  # a time would become a bare count
        value = value.item()
    if isinstance(value, Tensor) or _is_plain_array(value):
        name = f"{path[0]}/{len(paths)}"
        array = np.asarray(value)
        arrays[name], paths[name] = np.array(array, array.dtype.newbyteorder("<"), order="C"), path
        return None
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _split_off(item, [*path, key], arrays, paths) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_split_off(item, [*path, i], arrays, paths) for i, item in enumerate(value)]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    where = str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
    raise TypeError(
        f"A file holds numbers, strings, lists, dicts with string keys, and numeric arrays; {where} is "
        f"{value!r:.60}. Convert it first. Nothing was written."
    )


def remove_drafts(path: Path) -> None:
    """Deletes the temporary files that a killed process left. A young one may belong to a live process."""
    target = Path(os.path.realpath(path))
    for draft in target.parent.glob(f".{glob.escape(target.name[:100])}.{'[0-9a-f]' * 8}.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > 60:
                draft.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash or a full disk, `path` is the old file or the new one, whole."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        if path.is_fifo() or path.is_char_device():  # such as /dev/null, which a rename would destroy
            path.write_bytes(data)
            return
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"Could not save {path}: {error.strerror}. Any earlier file is intact") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def save(
    path: PathLike, model: Module, optimizer: Optimizer | None = None, extra: Mapping[str, Any] | None = None
) -> None:
    """Writes a model's weights as a safetensors file, with whatever else resumes its training. The write is atomic.

    Args:
        path: The file to write.
        model: The module whose `state_dict` is saved.
        optimizer: An optimiser whose state is saved too.
        extra: A dict of JSON data and arrays, which `load` returns.

    Example:
        ```python
        import rnnx
        from rnnx import nn, optim

        model = nn.GRU(3, 8)
        rnnx.save("run.safetensors", model, optim.Adam(model.parameters()), extra={"epoch": 3})
        ```
    """
    if not isinstance(model, Module) or not isinstance(extra, (Mapping, type(None))):
        raise TypeError(
            f"save takes a path, a module, an optimiser and a dict; got a {type(model).__name__} as the module and a "
            f"{type(extra).__name__} as extra."
        )
    arrays, optimizer_state = model.state_dict(), None
    if optimizer is not None:
        optimizer_state = optimizer.state_dict()
        optimizer_state |= {"kind": type(optimizer).__name__, "state": list(optimizer_state["state"].items())}
    paths: dict[str, list[str | int]] = {}
    parts = {"optimizer": optimizer_state, "extra": extra or {}}
    document = json.dumps({**{k: _split_off(v, [k], arrays, paths) for k, v in parts.items()}, "arrays": paths})
    if len(document) > MAX_HEADER_BYTES // 2:  # the header escapes it once more
        raise ValueError(
            f"A file's JSON data may take {MAX_HEADER_BYTES // 2:,} bytes; extra takes {len(document):,}. "
            "Store long lists as arrays."
        )
    metadata = {"rnnx_format": str(FORMAT), "rnnx": document, "crc32": _checksum(arrays, document)}
    write_atomically(Path(path), safetensors.numpy.save(arrays, metadata))


def read(path: PathLike) -> Contents:
    def damaged(cause: object) -> ValueError:
        return ValueError(
            f"{path} is not a whole rnnx model file: it is truncated, damaged or of another kind ({cause}). "
            "Copy or download it again, or use an earlier save."
        )

    with open(path, "rb"):  # for Python's own errors, which name the path
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = metadata.get("rnnx_format")
            arrays = {name: file.get_tensor(name) for name in file.keys()} if version == str(FORMAT) else {}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise damaged(error) from None
    if version is None:
        raise ValueError(
            f"{path} is a safetensors file that rnnx did not save. For plain weights, use "
            "model.load_state_dict(safetensors.numpy.load_file(path))."
        )
    if version != str(FORMAT):
        raise ValueError(f"{path} has format {version}, but this rnnx reads only up to {FORMAT}. Upgrade rnnx.")
    if metadata.get("crc32") != _checksum(arrays, metadata.get("rnnx", "")):
        raise damaged("its checksum is wrong")
    try:
        document = json.loads(metadata["rnnx"])
        for name, (*keys, last) in document["arrays"].items():
            holder = document
            for key in keys:
                holder = holder[key]
            holder[last] = arrays.pop(name)
        if document["optimizer"] is not None:
            document["optimizer"]["state"] = dict(document["optimizer"]["state"])
        return Contents(arrays, document["optimizer"], dict(document["extra"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(repr(error)) from None


def _check_ties(model: Module, weights: Arrays) -> None:
    """Refuses two different arrays for one tied tensor, of which only the last would be kept."""
    first_names: dict[int, str] = {}
    for name, tensor in model._saved_tensors().items():
        first = first_names.setdefault(id(tensor), name)
        if first != name and not np.array_equal(weights[first], weights[name], equal_nan=True):
            raise ValueError(
                f"It holds different values for {first} and {name}, which this {type(model).__name__} ties. Load it "
                "before you tie them."
            )


def load(path: PathLike, model: Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Restores a model and its optimiser from a file, in place. If the file does not fit, both stay as they were.

    Args:
        path: The file to read.
        model: A module with the names and the shapes that were saved.
        optimizer: An optimiser of the kind that was saved, or None to leave its state out.

    Returns:
        The `extra` of `save`.

    Example:
        ```python
        import rnnx
        from rnnx import nn

        rnnx.save("run.safetensors", nn.GRU(3, 8), extra={"epoch": 3})
        model = nn.GRU(3, 8)
        assert rnnx.load("run.safetensors", model) == {"epoch": 3}
        ```
    """
    contents = read(path)
    try:
        model._checked_state(contents.weights, strict=True)
        _check_ties(model, contents.weights)
        if optimizer is not None:
            if contents.optimizer is None:
                raise ValueError("It holds no optimiser's state. Load it without the optimiser.")
            if contents.optimizer["kind"] != type(optimizer).__name__:
                raise ValueError(
                    f"It holds the state of {contents.optimizer['kind']}, not of {type(optimizer).__name__}. "
                    "Make that optimiser, or load the file without one."
                )
            optimizer.load_state_dict(contents.optimizer)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    model.load_state_dict(contents.weights)
    return contents.extra
