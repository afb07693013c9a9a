"""Reductions across a block's threads, and the probe that lets them use sub-groups."""

import re
from unittest import mock

import numpy as np
import pytest

from rnnx.backends.array import FLOAT32, FLOAT64
from rnnx.backends.codegen import source
from rnnx.backends.codegen.gpu import lanes
from rnnx.backends.opencl import shuffles
from tests.backends.codegen.gpu import test_radeon
from tests.targets import CUDA_ALONE, GPU_SCHEDULE, SOFTWARE_GPUS, reopened

BLOCK = 128
MASKS = [0, 1, 7, 12, 31, 48, 127]


def kernel_body(limits, masks):
    """For each mask, the sums of two values and the maximum of a third."""
    lines = [
        f"""for (int n = 0; n < 3; ++n) totals[n] = values[n * ITEMS + ITEM];
        COMBINE_LANES(rx_sum, totals, 2, {mask}, exchange)
        COMBINE_LANES(rx_max, totals + 2, 1, {mask}, exchange)
        for (int n = 0; n < 3; ++n) results[({number} * 3 + n) * ITEMS + ITEM] = totals[n];"""
        for number, mask in enumerate(masks)
    ]
    head = "KERNEL reduce_lanes(GLOBAL const real *values, GLOBAL real *results) {"
    return "\n".join([lanes.text(limits), head, "SHARED real exchange[2 * GROUP]; real totals[3];", *lines, "}"])


@pytest.mark.on(GPU_SCHEDULE, CUDA_ALONE, "opencl:intel", *SOFTWARE_GPUS)
def test_every_thread_gets_the_total_of_its_lanes(device):
    device = reopened(device, schedule="gpu") if device.backend == "opencl" else device
    values, items = np.random.default_rng(0).integers(-99, 99, (3, 2 * BLOCK)).astype("f"), np.arange(2 * BLOCK)
    given, results = device.upload(values), device.empty((len(MASKS), *values.shape), FLOAT32)
    kernel = device.compile("reduce_lanes", kernel_body(device.limits, MASKS), FLOAT32, GROUP=BLOCK)
    kernel(2, given.storage.data, results.storage.data)
    for mask, got in zip(MASKS, device.download(results), strict=True):
        together = (items[:, None] ^ items) & ~mask == 0
        np.testing.assert_array_equal(got, [*values[:2] @ together, np.where(together, values[2], -np.inf).max(1)])


@pytest.mark.on("opencl:intel")
@pytest.mark.parametrize("shuffle, works", [("xor(x, ", True), ("xor(x, 1 + ", False), ("absent(x, ", False)])
def test_sub_groups_are_used_only_if_they_join_the_right_items(device, monkeypatch, shuffle, works):
    text = lanes.text(device.limits._replace(has_shuffles=True))
    monkeypatch.setattr(lanes, "text", lambda _: text.replace("shuffle_xor(x, ", f"shuffle_{shuffle}"))
    monkeypatch.setattr(shuffles, "cache", mock.Mock(**{"read.return_value": None}))
    assert reopened(device, schedule="gpu").limits.has_shuffles == works


@pytest.mark.on(GPU_SCHEDULE)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_a_radeon_swizzles_within_32_lanes_and_goes_through_memory_beyond(device, dtype):
    def assembly(mask):
        body = kernel_body(device.limits._replace(has_shuffles=True), [mask])
        return test_radeon.build("gfx906", source.assemble("opencl", body, dtype, {"LANES": 1, "GROUP": BLOCK})).stdout

    near, far = assembly(31), assembly(32)
    assert set(re.findall(r"swizzle\(SWAP,(\d+)\)", near)) == {"1", "2", "4", "8", "16"} and "s_barrier" not in near
    assert "s_barrier" in far and "ds_swizzle" not in far
