"""A fused layer in a graph that PyTorch makes: its masks stay inputs."""

import io

import pytest

from rnnx.interop import fuse
from tests.helpers import assert_close, flatten, library
from tests.interop.torch.common import (
    BATCH,
    HIDDEN,
    INPUTS,
    STEPS,
    flags,
    leaf,
    nn,
    own_loop,
    peephole,
    sequence,
    torch,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*runs step by step", "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


class Masked(nn.Module):
    def __init__(self, layer, *names):
        super().__init__()
        self.layer, self.names = layer, names

    def forward(self, x, *masks):
        return tuple(flatten(self.layer(x, **dict(zip(self.names, masks, strict=True)))))


def by_onnx(model, example):
    onnxruntime, file = library("onnxruntime"), io.BytesIO()
    torch.onnx.export(model, example, file, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    names = [given.name for given in session.get_inputs()]
    return lambda *given: session.run(None, {name: part.numpy() for name, part in zip(names, given, strict=True)})


def by_make_fx(model, example):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(model)(*example)


TRACERS = {
    "trace": torch.jit.trace,
    "onnx": by_onnx,
    "export": lambda model, example: torch.export.export(model, example).module(),
    "make_fx": by_make_fx,
}


def masks(*names):
    given = {**flags(), "lengths": torch.tensor([2, 0, STEPS])}
    return [given[name] for name in names]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("names", [(), ("reset",), ("lengths", "mask", "reset")])
@pytest.mark.parametrize("kind", ["cell", "both directions"])
def test_a_graph_follows_other_masks_than_its_examples(tracer, names, kind):
    layer = peephole() if kind == "cell" else fuse(nn.GRU(INPUTS, HIDDEN, bidirectional=True))
    model, x = Masked(layer, *names).eval(), sequence().detach()
    graph = TRACERS[tracer](model, (torch.ones_like(x), *map(torch.zeros_like, masks(*names))))
    assert_close(graph(x, *masks(*names)), model(x, *masks(*names)))


def test_an_exported_batch_may_have_any_size():
    model, x = Masked(peephole(batch_first=True), "lengths", "reset"), leaf(7, STEPS, INPUTS).detach()
    given, batch = (x, torch.arange(7) % STEPS, x[..., 0].relu().sign()), {0: torch.export.Dim("batch")}
    example = tuple(part[:BATCH].clone() for part in given)
    graph = torch.export.export(model, example, dynamic_shapes=(batch, (batch, batch))).module()
    assert_close(graph(*given), model(*given))


@pytest.mark.parametrize("tracer", ["trace", "export"])
@pytest.mark.parametrize("way", ["step", "unbatched"])
def test_flags_that_are_numbers_stay_inputs_of_a_step_and_of_a_single_sequence(tracer, way):
    class Model(Masked):
        def forward(self, x, reset):
            return (
                self.layer.step(x, torch.ones(1, STEPS, HIDDEN), reset=reset)
                if way == "step"
                else self.layer(x, reset=reset)
            )

    model, x, reset = Model(fuse(nn.GRU(INPUTS, HIDDEN))), sequence().detach()[:, 0], torch.tensor([0.0, 1, 0, 1, 0])
    assert_close(TRACERS[tracer](model, (x, 0 * reset))(x, reset), model(x, reset))


def test_vmap_takes_a_batch_of_masks():
    layer, x, reset = peephole(), sequence(), torch.stack(masks("mask", "reset"))
    got = torch.vmap(lambda reset: layer(x, reset=reset, lengths=[STEPS] * BATCH)[0])(reset)
    assert_close(got, torch.stack([own_loop(layer, x, reset=each)[0] for each in reset]))


def test_masks_may_be_on_the_meta_device():
    y, _ = peephole().to("meta")(sequence().to("meta"), reset=flags()["reset"].to("meta"))
    assert y.shape == (STEPS, BATCH, HIDDEN)


@pytest.mark.parametrize(
    "name, given, message",
    [("mask", torch.ones(BATCH, STEPS), "Transpose"), ("lengths", torch.ones(BATCH), "must be integers")],
)
def test_a_mask_of_the_wrong_form_is_named_while_tracing(name, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        torch.export.export(Masked(peephole(), name), (sequence().detach(), given))
