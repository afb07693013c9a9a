"""CuPy's RawKernel, on the shim."""

from tests.backends.cuda import card_double, shim
from tests.backends.cuda.card_double import PROPERTIES


class RawKernel:
    """It has no `enable_cooperative_groups`, with which CuPy before 14.2 may fail to build."""

    max_dynamic_shared_size_bytes = PROPERTIES["sharedMemPerBlock"]

    def __init__(self, code, name):
        self._source = code, name

    def compile(self):
        self._launch = shim.build(*self._source)

    @property
    def kernel(self):
        return self._function

    def _function(self, grid, block, args, *, shared_mem=0, enable_cooperative_groups=False):
        max_blocks = PROPERTIES["multiProcessorCount"] if enable_cooperative_groups else 2**31 - 1
        assert 0 < grid[0] <= max_blocks and isinstance(args, tuple)
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= PROPERTIES["sharedMemPerBlockOptin"]
        card_double.launch(lambda: self._launch(grid[0], block[0], args, enable_cooperative_groups, shared_mem))
