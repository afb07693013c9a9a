"""The real cuDNN for all that needs no card, and PyTorch's layers for the three calls that compute.

The real library makes and checks every descriptor, says where each weight lies, and checks each call's shapes. It does
that with zeros for a handle, which is not documented: so its version is pinned, and these tests have their own process.
"""

import collections
import ctypes
import itertools
import warnings
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import _disable_current_modes

from rnnx.backends.cuda.cudnn import api
from tests.backends.cuda import card_double, cupy_double

HANDLE = ctypes.create_string_buffer(1 << 16)
BAD_PARAMETERS = range(2000, 3000)
NOT_SUPPORTED = 3000
ALGORITHMS = {value: name.removeprefix("RNN_ALGO_") for name, value in api.CONSTANTS.items() if "RNN_ALGO_" in name}
calls = collections.deque(maxlen=1000)  # those that computed
refused = set()  # (algorithm, name of a call), beyond what any card refuses
wrong = set()  # the algorithms whose outputs are off


class Network(NamedTuple):
    algorithm: int
    mode: int
    bias: int
    bidirectional: int
    input_mode: int
    dtype: int
    arithmetic: int
    math: int
    inputs: int
    hidden: int
    projection: int
    layers: int


class Call(NamedTuple):
    name: str
    algorithm: str
    network: Network


class Record(NamedTuple):
    """What a reserve holds."""

    last_use: str
    algorithm: str
    layer: torch.nn.Module
    dtype: str
    leaves: list
    outputs: list
    gradients: dict | None = None  # of the layer's parameters


def _pointer(descriptor):
    return getattr(descriptor, "_as_parameter_", descriptor)


def _memory(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return torch.from_numpy(np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape))


class Double:
    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        own = getattr(type(self), f"_{name.removeprefix('cudnn').removesuffix('_v8').lower()}", None)
        if own is None:
            return getattr(self.real, name)

        def call(*arguments):
            if "RNN" in name:  # the right shapes get as far as the missing driver
                status = getattr(self.real, name)(*arguments)
                if status in BAD_PARAMETERS:
                    return status
                self.real.cudnnGetLastErrorString(ctypes.create_string_buffer(1), 1)  # reading it clears it
            own(self, *(x if isinstance(x, api.Descriptor) else _pointer(x) for x in arguments))
            return 0

        def compute(*arguments):
            card_double.refuse_capture("calling cuDNN")
            assert (self.stream or 0) == card_double.current_stream().ptr
            card_double.machine.queued += 1
            if not card_double.machine.computes:
                return 0
            network = self._network(arguments[1])
            algorithm = ALGORITHMS[network.algorithm]
            if (algorithm, name) in refused or (algorithm == "PERSIST_STATIC_SMALL_H" and network.hidden > 384):
                return NOT_SUPPORTED
            calls.append(Call(name, algorithm, network))
            # The real library is beyond PyTorch's modes, such as the one by which `explain` diverts writes.
            with _disable_current_modes(), torch.enable_grad(), torch.random.fork_rng([]):
                return call(*arguments)

        setattr(self, name, compute if name.startswith("cudnnRNN") else call)
        return getattr(self, name)

    def _create(self, handle):
        handle._obj.value = ctypes.addressof(HANDLE)

    def _setstream(self, handle, stream):
        self.stream = stream  # of whichever handle was told last

    def _getrnntempspacesizes(self, _, network, mode, data, work, reserve):
        """The real query needs a card. The real calls check these sizes, and ask for a reserve of up to 7 states."""
        described, (steps, rows) = self._network(network), self._sizes(data)[1:]
        cells = described.layers * (1 + described.bidirectional)
        ample = 256 * cells * steps * rows * (described.hidden + described.inputs) + (1 << 16)
        state_bytes = cells * steps * rows * described.hidden * (4 << described.dtype)
        work._obj.value = ((8 * cells + 8 + mode) << 20) + ample
        reserve._obj.value = mode * (8 * state_bytes + (1 << 16))

    def _network(self, descriptor):
        values = [c_int() for _ in Network._fields]
        wanted = (*map(byref, values), byref(c_void_p()), byref(c_int()))
        assert not self.real.cudnnGetRNNDescriptor_v8(_pointer(descriptor), *wanted)
        return Network(*(value.value for value in values))

    def _describe(self, descriptor):
        """PyTorch's layer for a descriptor, without weights."""
        network = self._network(descriptor)
        assert network.bias == 2
        dtype = ["float32", "float64"][network.dtype]
        kind = [torch.nn.RNN, torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU][network.mode]
        options = [{"nonlinearity": "relu"}, {}, {"proj_size": network.projection % network.hidden}, {}][network.mode]
        options |= {"bidirectional": bool(network.bidirectional), "dtype": getattr(torch, dtype)}
        return kind(network.inputs, network.hidden, network.layers, **options), dtype

    def _parts(self, network, layer, dtype, size, space):
        """(parameter, its rows, their memory in a weight space), where the real library says that they are."""
        gates, sides = len(layer.weight_ih_l0) // layer.hidden_size, ["", "_reverse"][: 1 + layer.bidirectional]
        suffixes = [f"_l{number}{side}" for number in range(layer.num_layers) for side in sides]
        for (cell, suffix), number in itertools.product(enumerate(suffixes), range(2 * gates + bool(layer.proj_size))):
            role, gate = ["ih", "hh", "hr"][number // gates], number % gates
            rows = slice(None) if role == "hr" else slice(gate * layer.hidden_size, (gate + 1) * layer.hidden_size)
            addresses, shapes = (c_void_p(), c_void_p()), (api.Descriptor("Tensor"), api.Descriptor("Tensor"))
            wanted = (shapes[0], byref(addresses[0]), shapes[1], byref(addresses[1]))
            assert not self.real.cudnnGetRNNWeightParams(HANDLE, network, cell, size, space, number, *wanted)
            for name, address in zip(("weight", "bias"), addresses, strict=True):
                if address.value:
                    parameter = getattr(layer, f"{name}_{role}{suffix}")
                    yield parameter, rows, _memory(address.value, parameter[rows].shape, dtype)

    def _sizes(self, data):
        values, lengths = [c_int() for _ in range(5)], (c_int * 65536)()
        wanted = (*map(byref, values), len(lengths), lengths, byref(ctypes.c_double()))
        assert not self.real.cudnnGetRNNDataDescriptor(_pointer(data), *wanted)
        _, layout, steps, rows, _ = (value.value for value in values)
        assert layout == 1 or set(lengths[:rows]) == {steps}, "only equal rows lie alike in both layouts"
        return lengths[:rows], steps, rows

    def _lengths(self, data, on_device):
        lengths, _, rows = self._sizes(data)
        assert _memory(on_device, rows, "int32").tolist() == lengths
        return np.array(lengths)

    def _check_spaces(self, network, mode, data, work_size, work, reserve_size, reserve):
        needed = c_size_t(), c_size_t()
        self._getrnntempspacesizes(HANDLE, network, mode, data, *map(byref, needed))
        for minimum, size, address in zip(needed, (work_size, reserve_size), (work, reserve), strict=True):
            assert not minimum.value or minimum.value <= size <= cupy_double.allocations[address].mem.size

    def _rnnforward(self, _, network, mode, on_device, data, x, __, y, ___, hx, hy, ____, cx, cy, size, space, *spaces):
        self._check_spaces(network, mode, data, *spaces)
        (layer, dtype), lengths = self._describe(network), self._lengths(data, on_device)
        algorithm = calls[-1].algorithm
        assert algorithm == "STANDARD" or (len(set(lengths)), dtype, layer.proj_size) == (1, "float32", 0)
        for parameter, rows, memory in self._parts(network, layer, dtype, size, space):
            parameter.data[rows] = memory * (1.1 if algorithm in wrong else 1)
        widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
        leaves = [_memory(x, (lengths.sum(), layer.input_size), dtype).clone()]
        for address, width in zip((hx, cx), widths, strict=False):
            shape = (layer.num_layers * (1 + layer.bidirectional), len(lengths), width)
            leaves.append(_memory(address, shape, dtype).clone() if address else leaves[0].new_zeros(shape))
        first, *states = (leaf.requires_grad_() for leaf in leaves)
        counts = torch.tensor((lengths > np.arange(lengths[0])[:, None]).sum(1))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            packed, finals = layer(PackedSequence(first, counts), tuple(states) if len(states) > 1 else states[0])
        outputs = [packed.data, *(finals if len(states) > 1 else [finals])]
        for address, output in zip((y, hy, cy), outputs, strict=False):
            _memory(address, output.shape, dtype)[...] = output.detach()
        if mode:
            cupy_double.allocations[spaces[-1]]._record = Record("forward", algorithm, layer, dtype, leaves, outputs)

    def _record(self, spaces, last_use):
        record = cupy_double.allocations[spaces[-1]]._record
        assert record.last_use == last_use, f"the reserve was last used by {record.last_use}"
        assert record.algorithm == calls[-1].algorithm, "another algorithm filled the reserve"
        return record

    def _rnnbackwarddata(self, _, network, __, ___, y, dy, data, dx, ____, hx, dhy, dhx, _____, cx, dcy, dcx, *spaces):
        self._check_spaces(network, 1, data, *spaces[2:])
        record = self._record(spaces, "forward")
        _, algorithm, layer, dtype, leaves, outputs, _ = record
        self._check_same(dtype, zip((y, hx, cx), (outputs[0], *leaves[1:]), strict=False))
        for parameter, rows, memory in self._parts(network, layer, dtype, *spaces[:2]):
            np.testing.assert_array_equal(memory * (1.1 if algorithm in wrong else 1), parameter.data[rows])
        pairs, parameters = zip((dy, dhy, dcy), outputs, strict=False), list(layer.parameters())
        seeds = [_memory(address, t.shape, dtype) if address else torch.zeros_like(t) for address, t in pairs]
        found = torch.autograd.grad(outputs, [*leaves, *parameters], seeds, retain_graph=True)  # for a copy's pass
        for address, gradient in zip((dx, dhx, dcx), found[: len(leaves)], strict=False):
            _memory(address, gradient.shape, dtype)[...] = gradient
        gradients = dict(zip(parameters, found[len(leaves) :], strict=True))
        cupy_double.allocations[spaces[-1]]._record = record._replace(last_use="data", gradients=gradients)

    def _rnnbackwardweights(self, _, network, adds, __, data, x, ___, hx, ____, y, size, space, *spaces):
        self._check_spaces(network, 1, data, *spaces)
        record = self._record(spaces, "data")
        self._check_same(record.dtype, zip((x, hx, y), (*record.leaves[:2], record.outputs[0]), strict=True))
        assert adds == 0
        for parameter, rows, memory in self._parts(network, record.layer, record.dtype, size, space):
            memory += record.gradients[parameter][rows]
        cupy_double.allocations[spaces[-1]]._record = record._replace(last_use="weights")

    def _check_same(self, dtype, pairs):
        """A backward call must get what the forward one got or gave."""
        for address, tensor in pairs:
            given = _memory(address, tensor.shape, dtype) if address else torch.zeros_like(tensor)
            np.testing.assert_array_equal(given, tensor.detach())
