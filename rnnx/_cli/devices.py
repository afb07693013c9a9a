"""List the devices, with what a bug report needs."""

from __future__ import annotations

import argparse
import platform
import textwrap

import rnnx
from rnnx.backends import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    print(f"rnnx {rnnx.__version__}, Python {platform.python_version()}, {platform.platform()}")
    for entry in registry.listings():
        print(f"\n{entry.spec}  {entry.name}{'' if entry.device else '  [unusable]'}")
        print(textwrap.indent("\n".join(entry.notes), "    "))
    print(f"\ndefault: {rnnx.device()}")
    return 0
