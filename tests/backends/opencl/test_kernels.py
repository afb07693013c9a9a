"""A replay on OpenCL."""

import pytest

import rnnx
from rnnx.backends.opencl import kernels
from tests.helpers import assert_close, normal


class Counted:
    """A kernel object that notes the index of each argument that is set."""

    def __init__(self, kernel, indices):
        self.kernel, self._indices = kernel, indices

    def set_arg(self, index, value):
        self._indices.append(index)
        self.kernel.set_arg(index, value)


@pytest.mark.on("opencl:pocl")
def test_only_the_arguments_that_changed_are_set(device, monkeypatch):
    indices, make = [], kernels._Clone.__init__

    def counting(clone, original):
        make(clone, original)
        enqueue, clone._kernel = clone._enqueue_kernel, Counted(clone._kernel, indices)
        clone._enqueue_kernel = lambda queue, counted, *sizes: enqueue(queue, counted.kernel, *sizes)

    monkeypatch.setattr(kernels._Clone, "__init__", counting)
    function = rnnx.capture(lambda x: ((x + 1).tanh() * 2).exp())

    def arguments_set(rows):
        indices.clear()
        x = normal(rows, 3)
        assert_close(function(x), ((rnnx.tensor(x) + 1).tanh() * 2).exp())
        return len(indices)

    _, _, _, first, again, _, other = map(arguments_set, (2, 9, 9, 9, 9, 5, 5))
    assert again <= 1  # the result's buffer
    assert again < other < first
