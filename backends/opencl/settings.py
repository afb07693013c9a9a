"""The environment variables of the OpenCL backend."""

from __future__ import annotations

import os

from rnnx.backends.errors import SettingError
from rnnx.backends.opencl.probe import FUNCTIONS


def schedule() -> str | None:
    name = os.environ.get("RNNX_CL_SCHEDULE", "").strip().lower()
    if name not in ("", "auto", "cpu", "gpu"):
        raise SettingError(f"RNNX_CL_SCHEDULE must be cpu or gpu, or unset; got {name!r}.")
    return name if name in ("cpu", "gpu") else None


def emulated() -> list[str]:
    names = os.environ.get("RNNX_CL_EMULATE", "").lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in (*FUNCTIONS, "all")]:
        raise SettingError(f"RNNX_CL_EMULATE must be all, or some of {','.join(FUNCTIONS)}; got {unknown[0]!r}.")
    return list(FUNCTIONS) if "all" in names else names
