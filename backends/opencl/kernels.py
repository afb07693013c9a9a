"""Launches kernels: with all their arguments, or in a replay with only those that have changed."""

from __future__ import annotations

import collections
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from rnnx.backends.errors import DeviceError
from rnnx.backends.opencl import drivers
from rnnx.backends.opencl.command_queue import CommandQueue
from rnnx.backends.runtime.launches import Launch, Numbered, RunLaunches, one_by_one
from rnnx.backends.thresholds import gpu as thresholds


class OpenCLKernel:
    def __init__(
        self,
        device: object,
        commands: CommandQueue,
        program: Any,
        kernel: Any,
        types: Sequence[type[Any] | None],
        group: int,
    ) -> None:
        self.commands, self.kernel, self.types, self.group = commands, kernel, types, group
        self.program = program  # which Intel's driver does not hand out again once it has been released
        self.failure = f"{device} could not run the kernel '{kernel.function_name}'"
        self.error = drivers.pyopencl().Error
        kernel.set_scalar_arg_dtypes(types)

    def __call__(self, groups: int, *arguments: object) -> None:
        try:
            self.commands.submit(self.kernel, (groups * self.group,), (self.group,), *arguments)
        except self.error as error:
            raise DeviceError(f"{self.failure}: {error}") from error


class _Clone:
    """A kernel object for one place in a recording. OpenCL keeps its arguments from one launch to the next."""

    def __init__(self, original: OpenCLKernel) -> None:
        cl = drivers.pyopencl()
        self._original, self._enqueue_kernel = original, cl.enqueue_nd_range_kernel
        self._kernel = cl.Kernel(original.program, original.kernel.function_name)
        self._packers = [kind and struct.Struct(np.dtype(kind).char).pack for kind in original.types]
        self._arguments: list[Any] = [None] * len(original.types)  # which keeps the buffers, and so their identity
        self._numbers: object = None  # the list that the scalars were last set from
        drivers.fork_guard.keep(self)

    def converted(self, arguments: Sequence[Any]) -> tuple[list[tuple[int, Any]], list[tuple[int, int]]]:
        """The arguments that are the same in each replay, and the numbers of the buffers, each with its index."""
        pairs = list(enumerate(zip(self._packers, arguments, strict=True)))
        fixed = [(index, pack(x) if pack else x) for index, (pack, x) in pairs if type(x) is not Numbered]
        return fixed, [(index, x.number) for index, (_, x) in pairs if type(x) is Numbered]

    def _enqueue(self, queue: Any, groups: int, fixed: Any, numbered: Any, buffers: Sequence[Any]) -> Any:
        kernel, current, group = self._kernel, self._arguments, self._original.group
        if fixed is not self._numbers:
            self._numbers = None
            for index, value in fixed:
                if value is not current[index] and not (type(value) is bytes and value == current[index]):
                    kernel.set_arg(index, value)
                    current[index] = value
            self._numbers = fixed
        for index, number in numbered:
            if (buffer := buffers[number]) is not current[index]:
                kernel.set_arg(index, buffer)
                current[index] = buffer if buffer.size <= thresholds.OPENCL_MAX_HELD_ARGUMENT_BYTES else None
        return self._enqueue_kernel(queue, kernel, (groups * group,), (group,))

    def launcher(self, groups: int, *arguments: Any) -> RunLaunches:
        original, converted = self._original, self.converted(arguments)

        def launch(buffers: Sequence[Any]) -> None:
            try:
                original.commands.submit(self._enqueue, groups, *converted, buffers)
            except original.error as error:
                raise DeviceError(f"{original.failure}: {error}") from error

        return launch


def prepared(launches: Sequence[Launch], clones: dict[Any, _Clone]) -> RunLaunches:
    """`clones` has those of the same commands at other sizes."""
    counts, calls = collections.Counter[OpenCLKernel](), list[RunLaunches]()
    for launch in launches:
        if launch.is_kernel:
            counts[launch.kernel] += 1
            key = launch.kernel, counts[launch.kernel]
            if key not in clones:
                clones[key] = _Clone(launch.kernel)
            calls.append(clones[key].launcher(*launch.arguments))
        else:
            calls.append(one_by_one([launch]))

    def run(buffers: Sequence[Any]) -> None:
        for call in calls:
            call(buffers)

    return run
