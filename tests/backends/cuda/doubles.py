"""Puts the doubles of CuPy and cuDNN under the CUDA backend, and hides the machine's other devices."""

import functools

from rnnx.backends import registry
from rnnx.backends.cuda import driver
from rnnx.backends.cuda.cudnn import api
from tests.backends.cuda import cupy_double


def install():
    real = api.library.__wrapped__

    @functools.cache
    def library():
        from tests.backends.cuda.cudnn_double import Double  # only now, since PyTorch is slow to import

        return Double(real())

    cupy_double.install()
    api.library, driver.version, registry.BACKENDS = library, lambda: 13000, ("cuda", "numpy")
