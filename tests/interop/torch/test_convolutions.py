"""Transposed and three-dimensional convolutions in a cell, held to the cell's own loop."""

import math
import random

import pytest

from rnnx.interop import fuse
from tests.interop.torch.common import BATCH, STEPS, F, check, flags, leaf, nn, torch
from tests.targets import CUDA_ALONE, EXHAUSTIVE, GPU_SCHEDULE


class Convolving(nn.Module):
    """Its result, of any size, is folded into the state."""

    def __init__(self, convolution, image):
        super().__init__()
        self.convolution, self.image = convolution, image

    def forward(self, x, h):
        y = self.convolution((x + h).unflatten(1, self.image)).flatten(1).tanh()
        return F.pad(y, (0, -y.shape[1] % h.shape[1])).unflatten(1, (-1, h.shape[1])).mean(1)


def random_convolution(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 3])
    channels, outputs = groups * rng.choice([1, 2, 5]), groups * rng.choice([1, 4])
    taps, stride, dilation = ([rng.randint(1, high) for _ in range(rank)] for high in (4, 3, 2))
    options = {"groups": groups, "bias": rng.random() < 0.7, "dilation": dilation}
    torch.manual_seed(seed)
    if rank == 3 and seed % 2:
        image = (channels, *(rng.randint(7, 8) for _ in range(rank)))
        return nn.Conv3d(channels, outputs, taps, stride, [rng.randint(0, 2) for _ in range(rank)], **options), image
    sizes = [rng.randint(1, 5) for _ in range(rank)]
    full = [(n - 1) * s + d * (k - 1) + 1 for n, s, d, k in zip(sizes, stride, dilation, taps, strict=True)]
    padding = [rng.randint(0, (length - 1) // 2) for length in full]
    extra = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    kind = getattr(nn, f"ConvTranspose{rank}d")
    return kind(channels, outputs, taps, stride, padding, extra, **options), (channels, *sizes)


def assert_right(convolution, image, device, **options):
    size = math.prod(image)
    check(fuse(Convolving(convolution, image), size, device=device), leaf(STEPS, BATCH, size), **options)


@pytest.mark.slow(keep=10)
@pytest.mark.parametrize("seed", range(300 if EXHAUSTIVE else 24))
def test_any_options(seed):
    assert_right(*random_convolution(seed), "numpy")


@pytest.mark.on("cpu", GPU_SCHEDULE, CUDA_ALONE)
@pytest.mark.parametrize(
    ("kind", "arguments", "image"),
    [(nn.ConvTranspose2d, (8, 6, 4, 2, 1), (8, 4, 5)), (nn.Conv3d, (4, 8, 3, 1, 1), (4, 3, 4, 5))],
    ids=["transposed", "volume"],
)
def test_on_a_devices_tiles(device, kind, arguments, image):
    torch.manual_seed(0)
    assert_right(kind(*arguments), image, device, **flags())


def test_a_transposed_convolution_of_the_wrong_channels_gets_pytorchs_error():
    layer = fuse(Convolving(nn.ConvTranspose1d(3, 4, 2), (2, 6)), 12)
    with pytest.raises((RuntimeError, ValueError), match="to have 3 channels"):
        layer(leaf(STEPS, BATCH, 12))
