"""Every public name has a docstring, whose examples run and whose `Args:` are the real ones."""

import inspect
import re
import textwrap

import pytest

import rnnx
from tests.helpers import library

MODULES = [
    "rnnx", "rnnx.data", "rnnx.distributed", "rnnx.interop", "rnnx.linalg", "rnnx.nn", "rnnx.nn.functional",
    "rnnx.nn.init", "rnnx.optim", "rnnx.optim.lr_scheduler",
]  # fmt: skip
BESIDE_ALL = ["all", "any", "max", "min", "pow", "round"]  # public, but `import *` must leave Python's own alone


def methods(cls):
    """The public methods and properties that rnnx gives a class, its private bases' included."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        member = getattr(member, "__func__", member)
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield name, member


def public_objects():
    """Each by its first name. The dtypes are NumPy's."""
    names = {getattr(rnnx, name): f"rnnx.{name}" for name in BESIDE_ALL}
    for module in map(library, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) or inspect.ismodule(value):
                names.setdefault(value, f"{module.__name__}.{name}")
    for cls in list(filter(inspect.isclass, names)):
        for name, member in methods(cls):
            names.setdefault(member, f"{names[cls]}.{name}")
    return {name: value for value, name in names.items()}


PUBLIC = public_objects()
DOCSTRINGS = {name: inspect.cleandoc(value.__doc__ or "") for name, value in PUBLIC.items()}


def examples(name):
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", DOCSTRINGS[name], re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(block) for block in blocks]


def test_every_public_name_has_a_docstring():
    assert [name for name, text in DOCSTRINGS.items() if not text] == []


def test_every_public_class_and_function_has_an_example():
    exported = [name for name, value in PUBLIC.items() if callable(value) and name.rpartition(".")[0] in MODULES]
    assert [name for name in exported if not examples(name)] == []


def test_the_arguments_that_a_docstring_lists_are_those_of_the_signature():
    listed, real = {}, {}
    for name, text in DOCSTRINGS.items():
        if section := re.search(r"^Args:\n((?: .*\n?)+)", text, re.MULTILINE):
            value = PUBLIC[name]
            parameters = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters
            listed[name] = re.findall(r"^    \**(\w+):", section[1], re.MULTILINE)
            real[name] = [each for each in parameters if each not in ("self", "cls") and not each.startswith("_")]
    assert "rnnx.nn.LSTM" in listed
    assert listed == real


def example_case(name):
    """Keras takes several seconds to import, so its example is left to `make test-all`."""
    return pytest.param(name, marks=[pytest.mark.exhaustive] * ("import keras" in DOCSTRINGS[name]))


@pytest.mark.parametrize("name", [example_case(name) for name in PUBLIC if examples(name)])
def test_a_docstrings_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    if "onnx" in name:
        library("onnx")
    rnnx.manual_seed(0)
    for code in examples(name):
        for imported in re.findall(r"^import (\w+)", code, re.MULTILINE):
            library(imported)
        with rnnx.use("numpy"):
            exec(compile(code, name, "exec"), {"__name__": "example"})
