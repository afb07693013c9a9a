"""Builds kernels from source, keeps them, and launches them."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rnnx.backends import debug
from rnnx.backends.array import INT32, DType
from rnnx.backends.codegen import source
from rnnx.backends.codegen.launch import Kernel, Limits
from rnnx.backends.codegen.schedule import Schedule
from rnnx.backends.codegen.source import Defines
from rnnx.backends.device import Device
from rnnx.backends.runtime import recording

_kernel_numbers = itertools.count(1)  # by which RNNX_DEBUG tells kernels of one name apart


class Launcher(Device):
    """The part of a `KernelDevice` on which the operations in `ops/` are written."""

    _can_replay = True
    limits: Limits
    schedule: Schedule
    identity: str  # the device and its driver's version, as a key for what is cached on disk

    def __init__(self) -> None:
        self._kernels: dict[Hashable, Kernel] = {}

    @abc.abstractmethod
    def build(self, name: str, text: str, types: Sequence[type[Any] | None], group: int) -> Kernel:
        """Build the kernel `name` of the program `text`. `types` has each scalar's type, and None for a buffer."""

    def kernel(self, key: Hashable, make: Callable[[], Kernel]) -> Kernel:
        """The kernel that is kept under `key`. The first call makes it."""
        found = self._kernels.get(key)
        if found is None:
            found = self._kernels[key] = make()
        return found

    def compile(self, name: str, body: str, dtype: DType, **overrides: object) -> Kernel:
        """Build `body` after the prelude, with the schedule's settings unless `overrides` has others."""
        defines: Defines = {
            **source.type_defines(dtype),
            "LANES": self.schedule.lanes(dtype),
            "GROUP": self.schedule.group,
            **{f"OWN_{function.upper()}": 1 for function in sorted({*self.emulated, *self.schedule.own_math})},
            **overrides,
        }
        text = source.assemble(self.backend, body, dtype, defines)
        group = int(str(defines["GROUP"]))

        def build() -> Any:
            label = f"{name} #{next(_kernel_numbers)}"
            if "source" in debug.topics:  # before the build, which may fail
                debug.report("source", f"{label} on {self._spec}", f"{source.header(defines)}\n{body}")
            types = source.parameter_types(body, dtype, defines.get("INDEX"))
            kernel = self.build(name, text, types, group)
            return recording.recordable(debug.timed(label, kernel, self.synchronize))

        return self.kernel(text, build)

    def file_kernel(self, name: str, dtype: DType, **defines: object) -> Kernel:
        """The kernel that is the whole of the file `name`."""
        key = (name, dtype, *defines.values())
        if key not in self._kernels:
            body = source.read(name)
            self._kernels[key] = self.compile(source.kernel_name(body), body, dtype, **defines)
        return self._kernels[key]

    def run_tasks(self, kernel: Kernel, tasks: int, elements: int, *arguments: object) -> None:
        """Launch a kernel with TASK_PARAMETERS, for tasks that touch `elements` in all."""
        if tasks:
            groups, share = self.schedule.spread(tasks, elements)
            kernel(groups, tasks, share, *arguments)

    def ints(self, values: NDArray[np.integer] | Sequence[int]) -> Any:
        """A buffer of 32-bit integers."""
        return self.upload(np.asarray(values, INT32)).storage.data
