"""What `fuse` returns, as a member of a PyTorch program."""

import copy
import gc
import io
import pickle
import threading
import weakref

import pytest

import rnnx
from rnnx.interop import fuse
from tests.helpers import assert_close, python, unobserved, weighted_sum
from tests.interop.torch.common import (
    BATCH,
    HIDDEN,
    INPUTS,
    STEPS,
    Peephole,
    Written,
    assert_same,
    check,
    flags,
    gradients,
    leaf,
    nn,
    own_loop,
    peephole,
    sequence,
    torch,
)


def given_state():
    return leaf(BATCH, HIDDEN), leaf(BATCH, HIDDEN, seed=1)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_it_agrees_with_the_cells_own_loop(reverse, masked):
    check(peephole(reverse=reverse), state=given_state(), **flags() if masked else {})


@pytest.mark.core
def test_it_runs_on_any_device_while_the_model_stays_on_the_host(device):
    layer = peephole(device=device)
    check(layer, state=given_state(), **flags())
    assert layer(sequence())[0].is_cpu and device._spec in repr(layer)


def test_lengths_and_batch_first():
    layer, x, lengths = peephole(batch_first=True), sequence(), [2, 0, STEPS]
    y, state = layer(x.transpose(0, 1), lengths=lengths)
    want = own_loop(layer, x, mask=torch.arange(STEPS)[:, None] < torch.tensor(lengths))
    assert_same((y.transpose(0, 1), state), want, [x, *layer.parameters()])


@pytest.mark.parametrize("shape", [(0, BATCH), (STEPS, 0)])
def test_an_empty_input(shape):
    y, (h, _) = peephole()(torch.zeros(*shape, INPUTS))
    assert y.shape == (*shape, HIDDEN) and h.shape == (shape[1], HIDDEN)


def test_steps_equal_one_call_and_a_masked_input_is_never_read():
    layer, options = peephole(), flags()
    x = sequence().detach().masked_fill(~options["mask"][..., None], torch.nan).requires_grad_()
    state, outputs = None, []
    for frame, mask, reset in zip(x, options["mask"], options["reset"].float(), strict=True):
        y, state = layer.step(frame, state, mask, reset)
        outputs.append(y)
    assert_same((torch.stack(outputs), state), layer(x, **options), [x, *layer.parameters()])


class Attentive(nn.Module):
    """It takes a dict, ids among it, and a context; and its output is apart from a state that is a matrix."""

    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(7, 2), nn.Linear(INPUTS, 3)

    def forward(self, x, state, context):
        (memory,), key = state, self.embedding(x["ids"])
        memory = 0.9 * memory + key[:, :, None] * (self.mix(x["values"]) * context["gain"].exp())[:, None]
        return memory.sum(1), (memory,)


def test_a_dict_a_context_and_a_state_with_a_shape():
    layer, gain = fuse(Attentive(), [(2, 3)], output_size=3), leaf(BATCH, 3)
    x, state = {"ids": torch.randint(7, (STEPS, BATCH)), "values": sequence()}, (leaf(BATCH, 2, 3),)
    reset, outputs, last = flags()["reset"], [], state
    for t in range(STEPS):
        last = (last[0] * ~reset[t, :, None, None],)
        y, last = layer.module({name: part[t] for name, part in x.items()}, last, {"gain": gain})
        outputs.append(y)
    got = layer(x, state, reset=reset, context={"gain": gain})
    assert_same(got, (torch.stack(outputs), last), [x["values"], gain, *state, *layer.parameters()])
    with pytest.raises(IndexError):
        layer({**x, "ids": x["ids"] + 7}, context={"gain": gain})


class Watching(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gru = function, nn.GRUCell(INPUTS, HIDDEN)

    def forward(self, pixels, h):
        return self.gru(self.function(pixels), h)


@pytest.mark.parametrize(
    "function, fused",
    [
        (lambda pixels: pixels / 255 if pixels[:, None].dtype == torch.uint8 else pixels.float(), True),
        (lambda pixels: (pixels.view(-1, 2, 2).mT.int() - 128).flatten(1) / 128 + (pixels > 9), True),
        (lambda pixels: (pixels - 128) / 128, False),
        (lambda pixels: (pixels[:, [2, 1, 0, 3]] - 128) / 128, False),
        (lambda pixels: (pixels / 255)[:, torch.ones(INPUTS, dtype=torch.uint8)], False),
    ],
)
@pytest.mark.filterwarnings("ignore:indexing with dtype")
def test_bytes_behave_as_bytes(function, fused):
    pixels = torch.randint(256, (STEPS, BATCH, INPUTS), dtype=torch.uint8)
    check(fuse(Watching(function), HIDDEN, device="numpy"), pixels, leaf(BATCH, HIDDEN), fused)


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_pytorchs_cells_need_no_state_size(kind):
    check(fuse(kind(INPUTS, HIDDEN), device="numpy"), **flags())


@pytest.mark.parametrize(
    "kind, options",
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 2, "dropout": 0.5}),
        (nn.GRU, {"bias": False, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 3}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_pytorchs_layers_keep_their_shapes_and_gain_masks(kind, options):
    module = kind(INPUTS, HIDDEN, **options).eval()
    layer, x = fuse(module, device="numpy"), sequence()
    _, state = module(x.detach())
    state = tuple(s.detach().requires_grad_() for s in state) if kind is nn.LSTM else state.detach().requires_grad_()
    leaves = [x, *module.parameters(), *(state if kind is nn.LSTM else [state])]
    assert_same(layer(x, state), module(x, state), leaves)
    assert_close(layer(x[0]), module(x[0]))

    steps, batch = (BATCH, STEPS) if module.batch_first else (STEPS, BATCH)
    lengths, rnn = torch.arange(batch) % steps + 1, nn.utils.rnn
    y, last = module(rnn.pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False), state)
    y = rnn.pad_packed_sequence(y, module.batch_first, total_length=steps)[0]
    assert_same(layer(x, state, lengths=lengths), (y, last), leaves)
    if not module.bidirectional:
        y, last = module(x[:1], state)
        assert_same(layer.step(x[0], state), (y[0], last), leaves)


def test_a_layer_drops_out_between_its_cells_and_follows_a_pruned_weight():
    from torch.nn.utils import prune

    layer, x = fuse(nn.GRU(INPUTS, HIDDEN, 2, dropout=0.5), device="numpy"), sequence()
    assert not torch.equal(layer(x)[0], layer(x)[0])
    prune.random_unstructured(layer.eval().module, "weight_hh_l0", 0.5)
    layer.module.weight_hh_l0_orig.data *= 2
    assert_close(layer(x), layer.module(x))


def test_gradcheck_passes_in_float64():
    layer, options = peephole().double(), flags()
    x, h, c = (t.detach().double().requires_grad_() for t in (sequence(), *given_state()))

    def call(x, h, c, *parameters):
        y, state = layer(x, (h, c), **options)
        return y, *state

    assert torch.autograd.gradcheck(call, (x, h, c, *layer.parameters()), fast_mode=True)


def test_training_with_layers_before_and_after_equals_the_loop():
    def trained(run):
        layer, before, after = peephole(), nn.Linear(INPUTS, INPUTS), nn.Linear(HIDDEN, 1)
        model = nn.ModuleList([before, layer, after])
        adam = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(3):
            adam.zero_grad()
            after(run(layer, before(sequence()))[0].relu_()).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            adam.step()
        return list(model.parameters())

    assert_close(trained(lambda layer, x: layer(x)), trained(own_loop))


def test_several_calls_share_a_backward_pass_and_retain_graph_allows_another():
    layer = peephole()
    for seed in range(4):
        x = leaf(6, BATCH, INPUTS, seed=seed)
        layer.module.wh.weight.data *= -1.1
        first, state = layer(x[:2])
        second, state = layer(x[2:4], state)
        third, _ = layer(x[4:], state)
        loss, leaves = weighted_sum(torch.cat([first, second, third])), [x, *layer.parameters()]
        once, twice = torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves)
        assert_close([once, twice], [gradients(own_loop(layer, x)[0], leaves)] * 2)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_nothing_that_it_borrows_is_written():
    layer, given = peephole(), [sequence(), *given_state(), leaf(STEPS, BATCH, HIDDEN), leaf(BATCH, HIDDEN, seed=2)]
    before = copy.deepcopy([*given, *layer.parameters()])
    y, (_, c) = layer(given[0], tuple(given[1:3]))
    torch.autograd.backward([y, c], given[3:])
    assert_close([*given, *layer.parameters()], before, 0)


def test_a_long_sequence_takes_a_second_backward_pass():
    layer, x = peephole(), leaf(3000, 200, INPUTS)
    loss, leaves = layer(x)[0].square().mean(), list(layer.parameters())
    assert_close(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves), 0)


def test_an_unused_parameter_gets_no_gradient_and_a_frozen_one_none():
    layer = peephole()
    layer.module.unused = nn.Parameter(torch.ones(1))
    layer.module.wh.requires_grad_(False)
    layer(sequence())[0].sum().backward()
    assert [name for name, p in layer.named_parameters() if p.grad is None] == ["unused", "wh.weight"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_any_write_to_a_parameter_is_seen_by_the_next_call(mode):
    layer, x = peephole(), sequence().detach()
    weight = layer.module.wh.weight
    writes = [
        lambda: weight.data.mul_(2),
        lambda: weight.detach().numpy().__imul__(-1),
        lambda: setattr(weight, "data", torch.randn(weight.shape[::-1]).T),
        lambda: setattr(layer.module.wh, "weight", nn.Parameter(torch.randn(weight.shape))),
    ]
    for write in writes:
        with mode():
            for _ in range(3):
                y = layer(x)[0]
        write()
        with mode():
            assert_close(layer(x), own_loop(layer, x))
        assert y.requires_grad == (mode is torch.enable_grad)


def test_a_write_between_the_passes_is_refused_as_in_pytorch():
    layer = peephole()
    y = layer(sequence())[0]
    with torch.no_grad():
        layer.module.wh.weight += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_memory_that_moved_between_the_passes_is_not_read():
    layer = peephole()
    y = layer(sequence())[0]
    layer.share_memory()
    with pytest.raises(RuntimeError, match="moved between"):
        y.sum().backward()


def test_a_gradient_may_arrive_sparse_or_as_zeros_without_memory():
    layer, x, ids = peephole(), sequence(), torch.tensor([1])
    h, want = layer(x)[1][0], own_loop(layer, x)[1][0]
    assert_same(nn.functional.embedding(ids, h, sparse=True), want[ids], [x])
    assert not gradients(layer(x)[0].sgn(), [x])[0].any()


def test_a_parametrisation_learns():
    layer = peephole()
    nn.utils.parametrizations.orthogonal(layer.module.wh)
    nn.utils.parametrizations.weight_norm(layer.module.wx)
    check(layer)


def test_checkpoints_have_the_modules_own_keys():
    plain, fused = (nn.ModuleDict({"cell": cell, "out": nn.Linear(2, 2)}) for cell in (Peephole(), peephole()))
    assert list(fused.state_dict()) == list(plain.state_dict())
    fused.load_state_dict(plain.state_dict())
    assert_close(list(fused.parameters()), list(plain.parameters()), 0)
    fused.cell.load_state_dict(Peephole().state_dict())
    wrong = {key.replace("peep", "other"): value for key, value in plain.state_dict().items()}
    assert tuple(fused.load_state_dict(wrong, strict=False)) == (["cell.peep"], ["cell.other"])


def test_parameters_buffers_and_submodules_are_named_as_in_a_checkpoint():
    plain, fused = (nn.ModuleDict({"cell": cell, "out": nn.Linear(2, 2)}) for cell in (Peephole(), peephole()))
    for cell in (plain.cell, fused.cell.module):
        cell.register_buffer("updates", torch.zeros(()))
        cell.norm = nn.BatchNorm1d(2)
    for ours, theirs in ((fused, plain), (fused.cell, plain.cell), (through_torch_save(fused), plain)):
        parameters, buffers = dict(ours.named_parameters()), dict(ours.named_buffers())
        assert list(parameters) == list(dict(theirs.named_parameters()))
        assert {*parameters, *buffers} == set(ours.state_dict())
        assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
        assert all(ours.get_parameter(name) is parameter for name, parameter in parameters.items())
        assert all(ours.get_buffer(name) is buffer for name, buffer in buffers.items())


@pytest.mark.parametrize("copied", [lambda layer: layer, copy.deepcopy])
def test_functional_call_takes_those_names(copied):
    layer, other, x = copied(peephole()), fuse(Peephole(), (HIDDEN, HIDDEN)), sequence()
    before, weights = list(layer.parameters()), {name: 1 * value for name, value in other.module.named_parameters()}
    assert_same(
        torch.func.functional_call(layer, weights, x, strict=True), own_loop(other, x), list(other.parameters())
    )
    assert all(now is then for now, then in zip(layer.parameters(), before, strict=True))
    with pytest.raises(TypeError, match="Parameter"):
        layer.peep = torch.zeros(HIDDEN)


def test_a_checkpoint_goes_through_the_layers_hooks_and_has_what_was_added_to_it():
    layer, twin, seen = peephole(), peephole(), []
    for value, each in enumerate([layer, twin]):
        each.register_buffer("updates", torch.tensor(value))
        each.module.norm = nn.BatchNorm1d(2)
    layer.register_state_dict_post_hook(lambda module, saved, *_: saved.update(old=saved.pop("peep")))
    twin.register_load_state_dict_pre_hook(lambda module, saved, *_: saved.update(peep=saved.pop("old") + 1))
    twin.norm.register_load_state_dict_pre_hook(lambda module, saved, prefix, metadata, *_: seen.append(metadata))
    twin.load_state_dict(saved := layer.state_dict())
    assert twin.updates == 0 and torch.equal(twin.peep, layer.peep + 1)
    assert seen == [saved._metadata["norm"]] == [{"version": 2}]


def test_an_attribute_of_the_module_is_written_where_it_is_read():
    layer = fuse(Written(lambda self, a, h: (a / self.heat).tanh(), heat=1.0, reverse="its own"), HIDDEN)
    layer.heat, layer.wh, layer.reverse = 2.0, (new := nn.Linear(HIDDEN, HIDDEN)), True
    assert (layer.module.heat, layer.module.wh, layer.module.reverse, layer.reverse) == (2.0, new, "its own", True)


def through_torch_save(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_has_its_own_parameters(copied):
    layer, x = peephole(device="numpy"), sequence()
    before = layer(x)
    twin = copied(layer)
    layer.module.peep.data += 1
    assert_close(twin(x), before)
    check(twin)


def test_dropout_follows_the_mode_and_pytorchs_seed():
    layer = fuse(Written(lambda self, a, h: self.drop(a.tanh()), drop=nn.Dropout(0.5)), HIDDEN, device="numpy")
    x, state = torch.randn(20, 10, INPUTS), rnnx.get_rng_state()
    torch.manual_seed(1)
    first, second = layer(x)[0], layer(x)[0]
    torch.manual_seed(1)
    assert torch.equal(first, layer(x)[0]) and not torch.equal(first, second) and rnnx.get_rng_state() == state
    assert 0.4 < (first == 0).float().mean() < 0.6 and not torch.equal(first[0] == 0, first[1] == 0)
    check(layer.eval())


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    from torch.utils.checkpoint import checkpoint

    layer, x = peephole(), sequence()
    weighted_sum(checkpoint(lambda x: layer(x)[0].tanh(), x, use_reentrant=reentrant)).backward()
    assert_close(x.grad, gradients(own_loop(layer, x)[0].tanh(), [x]))


def test_under_autocast_it_computes_in_float32():
    layer, x = peephole(), sequence()
    with torch.autocast("cpu", torch.bfloat16):
        got, stepped = layer(x.bfloat16()), layer.step(x[0].bfloat16())[0]
    assert got[0].dtype == stepped.dtype == torch.float32
    assert_close(stepped, got[0][0])
    assert_same(got, own_loop(layer, x.bfloat16().float()), list(layer.parameters()))


def test_under_torch_compile_it_is_a_graph_break():
    layer, x = peephole(), sequence()
    compiled = torch.compile(lambda x: layer(x.sin())[0].cos(), backend="eager")
    assert_same(compiled(x), own_loop(layer, x.sin())[0].cos(), [x, *layer.parameters()])


@pytest.mark.filterwarnings("ignore:.*runs step by step")
def test_under_pytorchs_transforms_pytorch_loops():
    layer, x, forward_ad = peephole(), sequence(), torch.autograd.forward_ad
    (want,), other = gradients(own_loop(layer, x)[0], [x]), 2 * x.detach()
    assert_close(torch.func.grad(lambda x: weighted_sum(layer(x)[0]))(x), want)
    with forward_ad.dual_level():
        loss = weighted_sum(layer(forward_ad.make_dual(x, other))[0])
        assert_close(forward_ad.unpack_dual(loss).tangent, (want * other).sum())
    assert_close(torch.export.export(layer, (x.detach(),)).module()(other), layer(other))


def test_under_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        layer, x = peephole(), sequence()
        model = nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):
            model.zero_grad()
            weighted_sum(model(x, **flags())).backward()
    finally:
        torch.distributed.destroy_process_group()
    parameters = list(layer.parameters())
    assert_close([p.grad for p in parameters], gradients(own_loop(layer, x, **flags()), parameters))


def test_threads_may_share_a_layer():
    layer, inputs, found = peephole(), [leaf(STEPS, BATCH, INPUTS, seed=n) for n in range(3)], {}

    def work(x):
        for _ in range(10):
            found[x] = gradients(layer(x), [x])

    threads = [threading.Thread(target=work, args=[x]) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close([found[x] for x in inputs], [gradients(own_loop(layer, x), [x]) for x in inputs])
    assert "apply" not in vars(torch.autograd.Function.__mro__[1])


def test_calls_that_overlap_draw_different_masks(monkeypatch):
    from rnnx.interop._torch.crossing import Crossing

    layer = fuse(Written(lambda self, a, h: nn.functional.dropout(a)), HIDDEN, device="numpy")
    x, found, both, leave = sequence(), [], threading.Barrier(2, timeout=60), Crossing.leave
    monkeypatch.setattr(Crossing, "leave", lambda *args, **kwargs: (both.wait(), leave(*args, **kwargs))[1])
    threads = [threading.Thread(target=lambda: found.append(layer(x)[0] == 0)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not torch.equal(*found)


def test_a_seed_that_another_thread_gives_rnnx_meanwhile_stays(monkeypatch):
    from rnnx._core import random

    def noise_key(*args, draw=random.noise_key):
        (other := threading.Thread(target=rnnx.manual_seed, args=[5])).start()
        other.join()
        return draw(*args)

    monkeypatch.setattr(random, "noise_key", unobserved(noise_key))
    fuse(Written(lambda self, a, h: nn.functional.dropout(a)), HIDDEN, device="numpy")(sequence())
    assert rnnx.get_rng_state() == {"seed": 5, "draws": 0}


def test_a_backward_pass_frees_what_the_call_kept():
    layer = peephole()
    gc.disable()
    try:
        for _ in range(4):  # a call that comes again takes a shorter way
            x = sequence() * 2
            kept, loss = weakref.ref(x.untyped_storage()), layer(x)[0].sum()
            del x
            assert kept() is not None
            loss.backward()
            assert kept() is None
    finally:
        gc.enable()


def test_explain_names_the_layers_of_a_model_and_changes_nothing():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop, self.core = nn.BatchNorm1d(BATCH), nn.Dropout(), peephole()

        def forward(self, x):
            return self.core(self.drop(self.norm(x)))

    model, random = Model(), torch.get_rng_state()
    assert [record[:2] for record in rnnx.explain(model, sequence())] == [("core", "fused")]
    assert not model.norm.running_mean.any() and torch.equal(torch.get_rng_state(), random)


def test_explain_leaves_what_another_thread_writes_meanwhile():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.core = peephole()
            self.register_buffer("counts", torch.zeros(2))

        def forward(self, x):
            self.counts[0] += 1
            assert self.counts[0] == 1
            (other := threading.Thread(target=lambda: self.counts[1].fill_(7))).start()
            other.join()
            return self.core(x)

    model = Model()
    assert rnnx.explain(model, sequence())[0].path == "fused" and model.counts.tolist() == [0, 7]


def test_a_gradient_of_a_gradient_is_refused_and_steps_give_it():
    layer, x = peephole(), sequence()
    (first,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"gradient of a gradient.*step\(\)"):
        torch.autograd.grad(first.square().sum() + x.sum(), x)
    (first,) = torch.autograd.grad(layer.step(x[0])[0].sum(), x, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), x)[0].any()


def test_a_batch_of_gradients_is_refused_and_jacrev_gives_it():
    layer, x, jacobian = peephole(), leaf(2, 1, INPUTS), torch.autograd.functional.jacobian
    with pytest.raises(RuntimeError, match="jacrev"):
        jacobian(lambda x: layer(x)[0], x, vectorize=True)
    with pytest.warns(UserWarning, match="step by step"):
        assert_close(torch.func.jacrev(lambda x: layer(x)[0])(x), jacobian(lambda x: layer(x)[0], x))


def returning(function, **options):
    return fuse(Written(function), HIDDEN, **options)


def hooked(register):
    layer = fuse(nn.GRU(INPUTS, HIDDEN))
    register(layer.module, print)
    return layer


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda x: fuse(torch.tanh, 3), "torch.nn.Module"),
        (lambda x: fuse(rnnx.nn.GRUCell(2, 3)), "nn.Sequencer"),
        (lambda x: fuse(Peephole()), "needs the state_size"),
        (lambda x: fuse(Peephole(), (6, 0)), "state_size"),
        (lambda x: fuse(peephole()), "fused already"),
        (lambda x: fuse(nn.GRU(INPUTS, HIDDEN), 3), "state_size of 6"),
        (lambda x: fuse(Peephole(), (5, 5))(x), "Check fuse's state_size"),
        (lambda x: fuse(Peephole(), (HIDDEN, 1))(x), "must return.*state_size"),
        (lambda x: fuse(Peephole(), HIDDEN)(x), "Check fuse's state_size"),
        (lambda x: fuse(Peephole(), (5, 5)).step(x[0]), "Check fuse's state_size"),
        (lambda x: returning(lambda self, a, h: (a, a))(x), "output_size"),
        (lambda x: returning(lambda self, a, h: a, output_size=HIDDEN)(x), r"an output of shape \(3, 6\)"),
        (lambda x: returning(lambda self, a, h: None)(x), "got NoneType"),
        (lambda x: returning(lambda self, a, h: a > 0)(x), "got torch.bool"),
        (lambda x: peephole()(x.to("meta")), "one device.*meta"),
        (lambda x: peephole()(x.half()), "float16.*autocast"),
        (lambda x: peephole().bfloat16()(x), "bfloat16.*autocast"),
        (lambda x: peephole()(x.long()), "computes in torch.float32: convert"),
        (lambda x: torch.autocast("cpu")(peephole().bfloat16().step)(x[0]), "computes in torch.float32: convert"),
        (lambda x: peephole()(x.double()), "one precision"),
        (lambda x: peephole()(x.detach().numpy()), "torch.as_tensor"),
        (lambda x: peephole()(x[0, 0]), "batch axis"),
        (lambda x: peephole()(x, torch.zeros(BATCH, HIDDEN)), "tuple of tensors"),
        (lambda x: peephole()(x, mask=torch.ones(BATCH, STEPS)), "Transpose"),
        (lambda x: peephole()(x, context=x[0]), "no parameter of that name"),
        (lambda x: fuse(nn.GRU(INPUTS, 2))(x[0], context=x[0]), "no parameter of that name"),
        (lambda x: hooked(nn.Module.register_forward_hook)(x), "hook.*that fuse returned"),
        (lambda x: hooked(nn.Module.register_full_backward_hook)(x), "hook.*that fuse returned"),
        (lambda x: peephole().step(x[0], reset=[True]), "each row"),
        (lambda x: peephole(reverse=True).step(x[0]), "whole sequences"),
        (lambda x: fuse(nn.GRU(3, 2))(x), "last axis"),
        (lambda x: fuse(nn.GRU(INPUTS, 2))(nn.utils.rnn.pack_sequence([x[0]]), lengths=[1]), "Leave out lengths"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action(sequence())


def test_a_tensor_that_would_lose_its_gradient_is_pointed_here():
    with pytest.warns(UserWarning, match="interop.fuse"):
        rnnx.nn.GRU(INPUTS, HIDDEN)(sequence())


def test_importing_rnnx_imports_no_torch():
    assert python("-c", "import rnnx, sys; rnnx.interop.fuse; sys.exit('torch' in sys.modules)").returncode == 0


def test_a_pytorch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.3.1+cpu"))
    with pytest.raises(ImportError, match=r"PyTorch 2\.4 or later; got 2\.3\.1"):
        peephole()


@pytest.mark.slow
def test_what_older_versions_of_pytorch_lack_is_not_needed():
    program = """
import torch, rnnx, torch._dynamo
del torch._C._autograd._get_current_graph_task_keep_graph, torch.overrides.redispatch_function
from tests.interop.torch.common import *
check(fuse(Written(lambda self, a, h: F.dropout1d(a[..., None], 0.0).flatten(1).tanh()), HIDDEN, device="numpy"))
"""
    result = python("-c", program)
    assert result.returncode == 0, result.stderr
