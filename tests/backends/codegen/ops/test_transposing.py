import itertools

import numpy as np
import pytest

import rnnx
from rnnx.backends.thresholds import cpu as thresholds
from tests.helpers import normal


@pytest.mark.parametrize("shape", [(2, 17, 67), (3, 16, 2, 35), (2, 3, 2, 3, 5)])
def test_pointwise_work_takes_its_axes_in_any_order(device, monkeypatch, shape):
    monkeypatch.setattr(thresholds, "MIN_TRANSPOSE_ELEMENTS", 1)
    values = normal(*shape)
    for axes, cut in itertools.product(itertools.permutations(range(len(shape))), (np.s_[:], np.s_[::-1, 1:])):
        x, want = rnnx.tensor(values)[cut].permute(axes), values[cut].transpose(axes)
        assert np.array_equal(x.clone().numpy(), want) and np.array_equal((x + x[:1]).numpy(), want + want[:1])
        target = rnnx.zeros(shape)
        target[cut].permute(axes).copy_(want)
        assert np.array_equal(target[cut].numpy(), values[cut])
        assert np.count_nonzero(target.numpy()) == want.size
