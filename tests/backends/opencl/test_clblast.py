import pytest

import rnnx
from tests.helpers import assert_close, need, normal
from tests.targets import GPU_SCHEDULE


@pytest.mark.on(GPU_SCHEDULE)
def test_a_replay_calls_clblast_again(device, monkeypatch):
    blas = device.blas()
    need("clblast", blas)

    def matmul(a, b, bias):
        out = device.empty((1, a.shape[1], b.shape[2]), a.dtype)
        blas(*(x.view(x.shape[1:], x.strides[1:]) for x in (a, b, out)), False, "highest")
        return out

    monkeypatch.setattr(device.schedule, "matmul", matmul)
    captured = rnnx.capture(lambda a, b: a @ b + 1)
    for seed in range(4):
        a, b = normal(70, 130, seed=seed), normal(130, 45, seed=seed)
        assert_close(captured(rnnx.tensor(a), rnnx.tensor(b)), a @ b + 1, 1e-5)
