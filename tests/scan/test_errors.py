"""Bad input gets an error that names the leaf, whether or not the step would fuse."""

import contextlib
import re

import numpy as np
import pytest

import rnnx
from tests.helpers import stepwise
from tests.scan.common import Box, Ours, Pair, Torch, mapped


def unchanged(state, x):
    return state, None


@pytest.fixture(params=[contextlib.nullcontext, stepwise], ids=["fused", "stepwise"])
def refused(request, framework):
    """Shapes, given as strings, stand for tensors."""

    def tensor(shape):
        return framework.tensor(np.ones([*map(int, shape.split())], np.float32)) if isinstance(shape, str) else shape

    def check(words, step=unchanged, init="3 4", xs="5 3 4", error=ValueError, **options):
        with request.param(), pytest.raises(error, match=".*".join(map(re.escape, words))):
            framework.scan(step, mapped(tensor, init), mapped(tensor, xs), **options)

    return check


def test_leaves_with_different_numbers_of_steps(refused):
    refused(["xs['b'][1] of shape (6, 3)", "xs['a'] of shape (5, 3, 4)"], xs={"a": "5 3 4", "b": ("5 3", "6 3")})
    refused(["xs.second of shape (5,)"], xs=Pair("5 3", "5"))
    refused(["steps=7", "xs[0] of shape"], xs=["5 3"], steps=7)


def test_a_state_without_the_batch(refused):
    refused(["init.right of shape (2, 4)"], init=Box("3 4", "2 4"))
    refused(["init[1] of shape ()"], init=("3 4", ""))
    refused(["batch, which is 5 in xs", "check batch_first"], batch_first=True)


def test_a_leaf_that_is_no_tensor(refused):
    refused(["int for init['t']"], init={"h": "3 4", "t": 0}, error=TypeError)
    refused(["float for xs[1]"], xs=("5 3", 0.5), error=TypeError)


@pytest.mark.parametrize(
    "changed, words",
    [
        (lambda h, c: {"h": h, "rest": Pair(c[:, :2], None)}, ["state['rest'].first", "(3, 4)", "(3, 2)"]),
        (lambda h, c: {"h": h, "rest": (c, None)}, ["state['rest'] as a Pair", "a tuple of 2"]),
        (lambda h, c: {"h": h, "rest": Pair(c, c)}, ["state['rest'].second as None", "a tensor"]),
        (lambda h, c: {"h": None, "rest": Pair(c, None)}, ["state['h'] as a tensor", "got None"]),
        (lambda h, c: {"h": h}, ["keys ['h', 'rest']", "keys ['h']"]),
        (lambda h, c: {"h": h[None], "rest": Pair(c, None)}, ["state['h']", "(1, 3, 4)"]),
    ],
)
def test_a_state_whose_structure_or_shape_changes(refused, changed, words):
    init = {"h": "3 4", "rest": Pair("3 4", None)}
    refused(words, lambda state, x: (changed(state["h"] + x, state["rest"].first), None), init)


def test_a_state_whose_dtype_changes(refused):
    refused(["state[1] in", "float32", "bool"], lambda s, x: ((s[0], s[1] > x), None), ("3 4", "3 4"), error=TypeError)


def test_results_that_are_no_state_and_output(refused):
    refused(["a pair, (state, y)", "a tensor of shape (3, 4)"], lambda h, x: h + x)
    refused(["shape (4,) for y['first']"], lambda h, x: (h, {"first": h.sum(0)}))
    refused(["float for y[1]"], lambda h, x: (h, (h, 1.0)), error=TypeError)


def test_an_output_whose_shape_changes_at_a_later_step(refused):
    widths = []

    def step(h, x):
        widths.append(len(widths) + 1)
        return h, [h, h[:, : widths[-1]]]

    refused(["y[1] as a tensor of shape (3, 1)", "(3, 2)"], step)


def test_an_until_that_gives_no_boolean_for_each_row(refused):
    refused(["(batch,) = (3,)", "shape (3, 4)"], until=lambda h: h > 0)
    refused(["(batch,) = (3,)", "float32"], until=lambda h: h[:, 0])
    refused(["until must be a function"], until=3, error=TypeError)


def test_the_other_arguments(refused):
    refused(["needs xs, or else steps"], xs=None)
    refused(["steps must be an integer", "-1"], xs=None, steps=-1)
    refused(["gives the batch"], init=None, xs=None, steps=2)
    refused(["step must be a function"], step=None, error=TypeError)
    refused(["scan", "mask", "(5, 3)"], mask=np.ones((3, 5), bool))
    refused(["5 steps; got 9"], lengths=[1, 2, 9])


def test_each_scan_names_the_other():
    with pytest.raises(TypeError, match=r"init\[0\]. For PyTorch's tensors, call rnnx.interop.scan"):
        rnnx.scan(unchanged, [Torch().tensor([1.0])], steps=1)
    with pytest.raises(TypeError, match=r"init\[0\]. For rnnx's tensors, call rnnx.scan"):
        rnnx.interop.scan(unchanged, [Ours().tensor([1.0])], steps=1)
