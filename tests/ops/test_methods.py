"""What type checkers are told of a tensor's methods, and the names that a row of the pointwise table gives."""

import inspect
import subprocess
import sys

import pytest

import rnnx
from rnnx._core import declarations
from rnnx._ops import methods, pointwise
from tests.helpers import ROOT, library


def members(kind):
    return {name: value for name, value in vars(kind).items() if callable(value) or isinstance(value, property)}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()][1:]


def test_each_attached_method_is_declared():
    declared, attached = members(declarations.Methods).keys(), members(methods.Methods).keys()
    assert attached <= declared <= attached | pointwise.PUBLIC.keys()


def test_each_declaration_has_the_parameters_of_its_method():
    for name, declared in members(declarations.Methods).items():
        attached = getattr(rnnx.Tensor, name)
        if isinstance(declared, property):
            assert (declared.fset is None) == (attached.fset is None), name
        else:
            assert parameters(declared) == parameters(attached), name


# It runs the table's module with one more row, as if that were in the file, and only then imports the rest of rnnx.
WITH_NEW_ROWS = '''
import importlib.machinery
import numpy as np

run = importlib.machinery.SourceFileLoader.exec_module
ROWS = """
FUNCTIONS["acosh"] = Function(
    np.arccosh, "rx_log({0} + rx_sqrt({0} * {0} - K(1)))", lambda g, y, x: (g / call("sqrt", x * x - 1),), "float",
    onnx="Acosh", doc="The inverse hyperbolic cosine.",
)
FUNCTIONS["xlogy"] = Function(
    lambda a, b: a * np.log(b), "{0} * rx_log({1})", lambda g, y, a, b: (g * call("log", b), g * a / b), "float",
    doc="a * log(b).",
)
"""

def run_with_rows(loader, module):
    run(loader, module)
    if module.__name__ == "rnnx.backends.ir.functions":
        exec(ROWS, vars(module))

importlib.machinery.SourceFileLoader.exec_module = run_with_rows
import rnnx, torch

class Cell(torch.nn.Module):
    def forward(self, x, h):
        return torch.xlogy((2 + x * x + h * h).acosh(), 2 + x * x)

x = torch.linspace(-1, 1, 24).reshape(4, 2, 3).requires_grad_()
h = torch.zeros(2, 3)
for step in x:
    h = Cell()(step, h)
(expected,) = torch.autograd.grad(h.sum(), x)
layer = rnnx.interop.fuse(Cell(), 3)
assert rnnx.explain(layer, x)[0].path == "fused"
torch.testing.assert_close(layer(x)[1], h)
torch.testing.assert_close(torch.autograd.grad(layer(x)[1].sum(), x)[0], expected)

assert {"acosh", "xlogy"} <= set(rnnx.__all__)
y = rnnx.tensor([2.0], requires_grad=True)
rnnx.xlogy(y.acosh(), 3).backward()
np.testing.assert_allclose(y.grad.numpy(), np.log(3) / np.sqrt(3), rtol=1e-5)
'''


@pytest.mark.slow
def test_a_new_row_is_a_function_a_method_and_a_fused_operation_with_its_gradient():
    library("torch")
    subprocess.run([sys.executable, "-c", WITH_NEW_ROWS], check=True, cwd=ROOT)
