"""PyTorch's tensors on a card. Under the test double, its tensors on the host pass for those."""

import contextlib
import copy
import itertools

import pytest

import rnnx
from rnnx.backends.runtime.foreign import CUDA_MEMORY
from rnnx.interop import convert, fuse, scan
from rnnx.interop._torch import crossing, layer_choice
from tests.backends.cuda import cupy_double
from tests.backends.cuda.card_double import Stream, counts, machine
from tests.helpers import assert_close, flatten, normal, paths, standard_path
from tests.interop.torch.common import HIDDEN, INPUTS, STEPS, flags, gradients, nn, own_loop, peephole, sequence, torch
from tests.targets import DOUBLE

pytestmark = pytest.mark.on("cuda")
_streams = itertools.count(0x1000)


@pytest.fixture
def place(device, monkeypatch):
    if DOUBLE:
        monkeypatch.setattr(crossing, "dlpack_device", lambda place: (CUDA_MEMORY, 0))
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


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_scan_of_a_matrix_state_on_the_card_agrees_with_its_loop(place, side_stream, on_side_stream):
    def leaves_on(where):
        shapes = [(STEPS, 3, 6), (STEPS, 3, 5), (3, 6, 5), (6, 5)]
        return [torch.tensor(normal(*s, seed=n), device=where, requires_grad=True) for n, s in enumerate(shapes)]

    def step_with(rate):
        def step(h, x):
            h = rate.sigmoid() * h + x[0][:, :, None] * x[1][:, None]
            return h, (h * x[1][:, None]).sum(2)

        return step

    def scanned(u, b, h, rate):
        return scan(step_with(rate), h, (2 * u, b))

    def looped(u, b, h, rate):
        outputs = []
        for x in zip(2 * u, b, strict=True):
            h, y = step_with(rate)(h, x)
            outputs.append(y)
        return h, torch.stack(outputs)

    def results(run, leaves):
        found = [part.cpu() for part in run(*leaves)]
        return found, [g.cpu() for g in gradients(found, leaves)]

    leaves, launches = leaves_on(place), counts["launches"]
    assert paths(scanned, *leaves) == ["fused"]
    with side_stream() if on_side_stream else contextlib.nullcontext():
        got = results(scanned, leaves)
    assert_close(got, results(looped, leaves_on("cpu")))
    assert not DOUBLE or counts["launches"] > launches


@pytest.mark.double
def test_all_the_work_is_on_pytorchs_stream_after_what_came_before_and_nothing_waits_or_is_uploaded(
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


@pytest.mark.double
@pytest.mark.parametrize("records", [False, True])
def test_no_result_or_gradient_is_in_cupys_pool_where_record_stream_would_not_protect_it(place, records):
    layer, x = peephole(), sequence()
    with torch.set_grad_enabled(records):
        results = flatten(layer(x))
    for tensor in (*results, *gradients(results, [x, *layer.parameters()])):
        blocks = cupy_double.allocations.values()
        assert not any(0 <= tensor.data_ptr() - block.ptr < block.mem.size for block in blocks)


@pytest.mark.double
def test_a_consumers_stream_waits_for_the_cards_whichever_is_current(device):
    ours = rnnx.ones(3) * 2
    machine.waits_between.clear()
    with (side := Stream(non_blocking=True)):
        ours.__dlpack__(stream=side.ptr)  # as cupy.from_dlpack asks
    assert machine.waits_between == [(side.ptr, 0)]


@pytest.mark.double
@pytest.mark.parametrize("memory", [CUDA_MEMORY, 13])  # and managed memory
def test_the_card_waits_for_the_stream_in_which_an_array_is_taken(device, memory):
    class Produced:
        __dlpack__ = cupy_double.ndarray((3,), "float32", device.card.allocate(12)).__dlpack__

        def __dlpack_device__(self):
            return memory, 0

    machine.waits_between.clear()
    with (side := Stream(non_blocking=True)):
        assert rnnx.from_dlpack(Produced()).device is device
    assert machine.waits_between == [(0, side.ptr)]


def test_a_write_to_the_cards_shared_memory_before_the_backward_pass_is_refused(device, place):
    weight, x = rnnx.ones(3, requires_grad=True), rnnx.ones(3)
    theirs, loss = torch.from_dlpack(x.__dlpack__() if DOUBLE else x), (weight * x).sum()
    loss.backward(retain_graph=True)
    theirs += 1
    with pytest.raises(RuntimeError, match="DLPack"):
        loss.backward()


@pytest.fixture
def capturing(place, monkeypatch):
    """The double cannot capture PyTorch's work, so it only says that it does."""

    @contextlib.contextmanager
    def pretended():
        with monkeypatch.context() as patch:
            patch.setattr("rnnx.interop._torch.graphs.is_card", lambda place: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    return pretended


@pytest.mark.double
def test_while_pytorch_captures_a_graph_all_the_work_is_its_own(capturing):
    layer, x, options = peephole(), sequence(), flags()
    before, queued = layer(x)[0].sum(), machine.queued
    with capturing():
        with pytest.warns(UserWarning, match="CUDA graph"):
            got = results_and_gradients(layer, x, **options)
        with pytest.raises(RuntimeError, match="CUDA graph cannot capture the backward pass"):
            before.backward()
    assert machine.queued == queued
    assert_close(got, on_the_host(layer, x, **options))


@pytest.mark.skipif(DOUBLE, reason="the double cannot capture PyTorch's work")
@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_a_cuda_graph_replays_with_new_inputs_and_masks(place):
    layer, x, reset = peephole().to(place), sequence().detach().to(place), flags()["reset"].to(place)
    with torch.no_grad():
        layer.step(x[0])  # cuBLAS cannot start inside a capture
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x, reset=reset)[0]
        x.mul_(2), reset.logical_not_()
        graph.replay()
        assert_close(y.cpu(), layer(x, reset=reset)[0].cpu())


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_converted_layer_runs_on_the_card_where_pytorch_has_no_cudnn(place, monkeypatch, is_packed):
    def results(layer, x):
        given = nn.utils.rnn.pack_padded_sequence(x, [2, STEPS, 3], enforce_sorted=False) if is_packed else x
        y, h = layer(given)
        found = [(y.data if is_packed else y).cpu(), h.cpu()]
        return found, [g.cpu() for g in gradients(found, [x, *layer.parameters()])]

    monkeypatch.setattr(layer_choice, "is_faster_in_pytorch", lambda call: False)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda x: False)
    plain, x = nn.GRU(INPUTS, HIDDEN, 2, bidirectional=True), sequence()
    layer, there = convert(copy.deepcopy(plain)).to(place), x.detach().to(place).requires_grad_()
    assert_close(results(layer, there), results(plain, x))
    assert paths(layer, there) == [standard_path()]
