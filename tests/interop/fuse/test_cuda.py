"""PyTorch's tensors on a card. Under the test double, its tensors on the host pass for those."""

import contextlib
import copy
import itertools

import pytest

import rnnx
from rnnx.backends.foreign import CUDA_MEMORY
from rnnx.interop import fuse
from rnnx.interop._torch import crossing
from tests.cuda.card_double import counts, machine
from tests.helpers import assert_close, flatten, normal, paths, standard_path
from tests.interop.fuse.common import HIDDEN, INPUTS, STEPS, flags, gradients, nn, own_loop, peephole, sequence, torch
from tests.targets import DOUBLE

pytestmark = pytest.mark.on("cuda")
_streams = itertools.count(0x1000)


@pytest.fixture
def place(device, monkeypatch):
    if DOUBLE:
        monkeypatch.setattr(crossing, "dlpack_place", lambda place: (CUDA_MEMORY, 0))
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return device._torch_name


@pytest.fixture
def side_stream(place, monkeypatch):
    @contextlib.contextmanager
    def pretended():
        with monkeypatch.context() as patch:
            address = next(_streams)
            patch.setattr(crossing, "stream_of", lambda place: address)
            yield address

    @contextlib.contextmanager
    def real():
        stream = torch.cuda.Stream(place)
        stream.wait_stream(torch.cuda.current_stream(place))
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # work on any other stream would overtake what follows
            yield stream.cuda_stream
        torch.cuda.current_stream(place).wait_stream(stream)

    return pretended if DOUBLE else real


def results_and_gradients(layer, x, **options):
    """Brought to the host."""
    results = [part.cpu() for part in flatten(layer(x * 2, **options))]
    return results, [g.cpu() for g in gradients(results, [x, *layer.parameters()])]


def on_the_host(layer, x, **options):
    results = flatten(own_loop(layer, x * 2, **options))
    return results, gradients(results, [x, *layer.parameters()])


@pytest.mark.parametrize("kind", ["own", "standard"])
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_cell_on_the_card_agrees_with_its_loop(place, side_stream, kind, on_side_stream):
    layer, x, options = peephole() if kind == "own" else fuse(nn.GRUCell(INPUTS, HIDDEN)), sequence(), flags()
    moved, there = copy.deepcopy(layer).to(place), x.detach().to(place).requires_grad_()
    assert paths(moved, there) == ["fused" if kind == "own" else standard_path()]
    with side_stream() if on_side_stream else contextlib.nullcontext():
        got = results_and_gradients(moved, there, **options)
    assert_close(got, on_the_host(layer, x, **options))


@pytest.mark.double
def test_all_the_work_is_on_pytorchs_stream_after_what_came_before_and_nothing_waits_or_is_copied(
    device, side_stream, monkeypatch
):
    layer, x = peephole(), sequence()
    results_and_gradients(layer, x)  # which builds the kernels
    waits, uploads, write = counts["waits"], [], device.write
    monkeypatch.setattr(device, "write", lambda target, data: (uploads.append(data), write(target, data)))
    machine.streams.clear()
    with side_stream() as address:
        results_and_gradients(layer, x)
    assert machine.streams == [address] and machine.waits_between[-1] == (address, 0) and counts["waits"] == waits
    assert all(data.size < HIDDEN for data in uploads if data.dtype.kind == "f")  # only the cell's Python numbers
    results_and_gradients(layer, x)
    assert machine.streams == [address, 0] and machine.waits_between[-1] == (0, address)


def test_dlpack_shares_the_cards_memory(device, place):
    theirs = torch.tensor(normal(STEPS, 7), device=place)[1:, 2:]
    ours = rnnx.Tensor._wrap(device.borrow(theirs)) if DOUBLE else rnnx.from_dlpack(theirs)
    ours.mul_(2)
    assert ours.device is device and ours.__dlpack_device__()[0] == CUDA_MEMORY
    assert_close(theirs.cpu(), 2 * normal(STEPS, 7)[1:, 2:])
    assert torch.from_dlpack(ours.__dlpack__() if DOUBLE else ours).data_ptr() == theirs.data_ptr()
