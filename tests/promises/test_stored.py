"""What a release has pickled or saved opens whole, and goes on as it would have there."""

import io
import pickle
import pickletools
import sys
import zipfile

import numpy as np
import pytest

import rnnx
from rnnx import nn, optim
from tests.data import samples
from tests.helpers import ROOT, library, need
from tests.targets import found

ARCHIVE = ROOT / "tests" / "data" / "stored-8e534fb.zip"


def member(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return archive.read(name)


def assert_as_released(results, name):
    expected = list(np.load(io.BytesIO(member(f"{name}.npz"))).values())
    for number, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"result {number}"
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, err_msg=f"result {number}")
        else:
            assert got.tolist() == want.tolist(), f"result {number}"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("backend, name", [(key, name) for key, names in samples.BY_BACKEND.items() for name in names])
def test_a_pickle_goes_on(backend, name):
    need(backend, backend in found())
    if name == "fused":
        library("torch")
    with rnnx.use(backend):
        stored = pickle.loads(member(f"{backend}/{name}.pickle"))
        assert_as_released(samples.SAMPLES[name].use(stored), f"{backend}/{name}.pickle")


def test_a_pickle_opens_on_its_own_device():
    need("cpu", "cpu" in found())
    assert {tensor.device.backend for tensor in pickle.loads(member("cpu/tensors.pickle"))} == {"cpu"}


@pytest.mark.parametrize("name", [name for name in samples.SAMPLES if name != "fused"])
def test_an_opened_pickle_can_be_stored_again(name):
    opened = pickle.loads(member(f"numpy/{name}.pickle"))
    again = pickle.loads(pickle.dumps(opened))
    assert_as_released(samples.SAMPLES[name].use(again), f"numpy/{name}.pickle")


@pytest.mark.parametrize("recipe", samples.RECIPES)
def test_a_model_file_goes_on(recipe, tmp_path):
    name = f"numpy/{recipe}.safetensors"
    (tmp_path / "run").write_bytes(member(name))
    assert_as_released(samples.use_file(tmp_path / "run", recipe), name)


PUBLIC = (rnnx, nn, nn.functional, nn.init, optim, optim.lr_scheduler, rnnx.data, rnnx.interop, rnnx.distributed)
BUILT_IN_NAMES = {"rnnx.all", "rnnx.any", "rnnx.max", "rnnx.min", "rnnx.pow", "rnnx.round"}  # public, outside __all__
EXPORTED = {f"{module.__name__}.{name}" for module in PUBLIC for name in module.__all__} | BUILT_IN_NAMES
# Stored pickles hold these names, so none may ever go.
UNEXPORTED = {
    "rnnx": "_Chosen _Explanation _Record _find_device",
    "rnnx.nn": "_Arguments _Hook _Mismatch _RemovableHandle",
    "rnnx.optim": "_Group",
    "rnnx.interop": """_Fused _OnnxActivation _OnnxGRU _OnnxLSTM _OnnxLSTMCell _OnnxRNN
        _exponential _hard_silu _log_sigmoid _mish _relu6 _softmax""",
}


def paths_in(value):
    """Protocol 2 gives each class or function one opcode, and reaches a member of a class through the class."""
    opcodes = pickletools.genops(pickle.dumps(value, protocol=2))
    paths = {argument.replace(" ", ".") for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    return {path for path in paths if path.startswith("rnnx.")}


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_a_new_pickle_names_no_private_module(name):
    if name == "fused":
        library("torch")
    unexported = {f"{module}.{name}" for module, names in UNEXPORTED.items() for name in names.split()}
    assert not paths_in(pickle.loads(member(f"numpy/{name}.pickle"))) - EXPORTED - unexported


@pytest.mark.parametrize("module", UNEXPORTED)
def test_each_unexported_name_is_still_there(module):
    library("torch")
    for name in UNEXPORTED[module].split():
        assert paths_in(getattr(sys.modules[module], name)) == {f"{module}.{name}"}


def test_a_pickle_of_built_in_modules_names_only_exported_classes():
    model = nn.Sequencer(nn.LSTM(3, 2, activation=nn.functional.gelu), nn.BatchNorm1d(2))
    names = "nn.Sequencer nn.LSTM nn.LSTMCell nn.functional.gelu nn.BatchNorm1d nn.Parameter Tensor"
    assert paths_in(model) == {f"rnnx.{name}" for name in names.split()}


def test_every_public_function_and_class_is_pickled_by_a_public_name():
    values = [getattr(module, name) for module in PUBLIC for name in module.__all__]
    values += [value for name, value in vars(rnnx.Tensor).items() if not name.startswith("_")]
    values = list(filter(callable, values))
    assert not paths_in(values) - EXPORTED
    assert pickle.loads(pickle.dumps(values)) == values


def test_an_opened_fused_layer_passes_through_torch_save():
    torch = library("torch")
    file = io.BytesIO()
    torch.save(pickle.loads(member("numpy/fused.pickle")), file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_as_released(samples.use_fused(again), "numpy/fused.pickle")
