"""The `rnnx` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

import rnnx
from rnnx._cli import bench, devices, export, sample, train

_COMMANDS = {"devices": devices, "train": train, "sample": sample, "export": export, "bench": bench}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rnnx", description=rnnx.__doc__, epilog="RNNX_BACKEND chooses the device; `rnnx devices` lists them."
    )
    parser.add_argument("--version", action="version", version=f"rnnx {rnnx.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def _message(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return f"Out of memory ({error}). Use a smaller model or batch."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}. Check the path." if error.filename else f"{error.strerror}."
    return str(error)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"rnnx: {message}", file=sys.stderr)
            return int(_COMMANDS[args.command].run(args))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rnnx sample model | head`; keep the flush at exit from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, rnnx.DeviceError) as error:
        message = f"rnnx {args.command}: {_message(error)}"
        if rnnx.distributed.init.cache_info().currsize and rnnx.distributed.init().size > 1:
            rnnx.distributed.init()._abort(message)
        print(message, file=sys.stderr)
        return 1
