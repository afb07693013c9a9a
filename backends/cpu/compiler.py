"""The machine's C compiler, and the libraries that it has built."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from rnnx.backends import debug
from rnnx.backends.errors import DeviceError
from rnnx.backends.runtime import cache, process_state
from rnnx.backends.runtime.waiting import building

INSTALL_ADVICE = (
    "Install gcc or clang (`apt install gcc`, or on macOS `xcode-select --install`), or without root "
    "`pip install ziglang` (rnnx's `cc` extra). CC names the one to use."
)
_BFLOAT16_PAIRS = {"__AVX512BF16__": "X86", "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC": "ARM"}
_KIND = "libraries"  # of cache entry
_FLAGS = (
    *("-std=gnu11", "-O2", "-g0", "-w", "-fPIC", "-ftree-vectorize"),
    "-fno-fast-math",  # whatever CC says: kernels test for NaN, and round by adding and subtracting
    *("-ffp-contract=fast", "-fno-math-errno"),
)


def candidates() -> list[list[str]]:
    """The commands to try: CC alone if it is set, or else those on the path and then the `cc` extra's."""
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise DeviceError(f"CC must be a command, such as clang; got {os.environ['CC']!r} ({error}).") from error
    if named:
        return [named]
    found = [[path] for path in map(shutil.which, ("cc", "gcc", "clang")) if path]
    if (extra := importlib.util.find_spec("ziglang")) and extra.origin:
        found.append([str(Path(extra.origin).with_name("zig")), "cc"])
    return found


class Library:
    """A built program in this process. It is never unloaded, so its addresses last."""

    def __init__(self, path: Path) -> None:
        with process_state.float_mode_kept():
            self._loaded = ctypes.CDLL(str(path))

    def address_of(self, name: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._loaded, name))

    def set_pointer(self, name: str, address: int) -> None:
        ctypes.c_void_p.in_dll(self._loaded, name).value = address

    def procedure(self, name: str) -> Callable[..., None]:
        """It runs without the interpreter's lock. To be quick it checks no argument, and takes an int as C's."""
        function = self._loaded[name]
        function.restype = None
        return function


class Compiler:
    def __init__(self, command: Sequence[str]) -> None:
        """Raises DeviceError unless the command runs."""
        self.command = list(command)
        self.flags = list(_FLAGS)
        if any(word.startswith(("-march=", "-mcpu=")) for word in command):
            self.macros = self._macros()
        else:
            self.macros = self._target_this_processor()
        self.vector_bytes = 64 if "__AVX512F__" in self.macros else 32 if "__AVX2__" in self.macros else 16
        self.vector_registers = 32 if self.vector_bytes == 64 or "__aarch64__" in self.macros else 16
        self.bfloat16_pairs = next((kind for macro, kind in _BFLOAT16_PAIRS.items() if macro in self.macros), "")
        if self.vector_bytes == 64:
            self.flags.append("-mprefer-vector-width=512")
        self.version = ("" if "__clang__" in self.macros else "gcc ") + self.macros.get("__VERSION__", "").strip('"')
        # The macros tell the compiler's version, and every feature of the processor that it will use.
        self.identity = repr([self.command, self.flags, platform.libc_ver(), sorted(self.macros.items())])

    def __str__(self) -> str:
        return shlex.join(self.command)

    def _target_this_processor(self) -> dict[str, str]:
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        self.flags.append(native)
        try:
            return self._macros()
        except DeviceError:  # older compilers for ARM do not know the flag
            self.flags.remove(native)
            return self._macros()

    def _macros(self) -> dict[str, str]:
        lines = self._run(["-dM", "-E", "-x", "c", os.devnull]).splitlines()
        words = [line.split(maxsplit=2) for line in lines if line.startswith("#define ")]
        return {name: "".join(value) for _, name, *value in words}

    def _run(self, arguments: Sequence[str]) -> str:
        environment = dict(os.environ)
        if Path(self.command[0]).name == "zig":
            environment.setdefault("ZIG_GLOBAL_CACHE_DIR", _zig_cache())
        try:
            # In its own session, it is not stopped by a Ctrl-C that the program means to handle.
            result = subprocess.run(
                [*self.command, *self.flags, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise DeviceError(f"`{self}` could not be started: {error}") from error
        if result.returncode:
            raise DeviceError(f"`{self}` failed with status {result.returncode}. Its log:\n{result.stderr}".strip())
        return result.stdout

    def where_kept(self) -> str:
        folder = cache.private_folder(_KIND, self.identity)
        return str(folder.parent) if folder else "not kept; set RNNX_CACHE_DIR to a folder that only you can write"

    def load(self, name: str, text: str) -> Library:
        """The library of the program `text`, from the cache if it is there and whole."""
        folder = cache.private_folder(_KIND, self.identity + text)
        entries = list(folder.glob("*.so")) if folder else []
        for path in entries:
            with contextlib.suppress(OSError):
                if path.name == _name_for(path.read_bytes()):  # loading a damaged one could crash
                    library = Library(path)
                    if "cache" in debug.topics:
                        debug.report("cache", f"loaded {name} for cpu from {path}")
                    return library
        if folder is None:
            reason = "there is no cache folder that only you can write"
        else:
            reason = cache.DAMAGED if entries else cache.ABSENT
        try:
            with building("cpu", name, reason), tempfile.TemporaryDirectory(prefix="rnnx-") as scratch:
                return _keep_and_load(self._build(text, Path(scratch)), folder)
        except OSError as error:
            raise DeviceError(
                f"`{self}` gave no library that loads: {error}. It must build for this machine, and RNNX_CACHE_DIR "
                "or TMPDIR must be a folder with room, from which programs may run."
            ) from error

    def _build(self, text: str, scratch: Path) -> Path:
        source, library = scratch / "kernel.c", scratch / "kernel.so"
        source.write_text(text, "utf-8")
        self._run(["-pipe", "-shared", "-pthread", str(source), "-o", str(library), "-lm"])
        return library


@functools.cache
def _zig_cache() -> str:
    """Zig builds parts of the C library at first, and cannot work without a folder for them."""
    return str(cache.private_folder(_KIND, "zig") or cache.scratch_folder())


def _name_for(library: bytes) -> str:
    return f"{hashlib.sha256(library).hexdigest()}.so"


def _keep_and_load(built: Path, folder: Path | None) -> Library:
    library = built.read_bytes()
    if folder:
        with contextlib.suppress(OSError):
            kept = folder / _name_for(library)
            cache.put(kept, library)
            return Library(kept)
    return Library(built)
