"""What a release has pickled or saved opens whole, and goes on as it would have there."""

import io
import pickle
import zipfile

import numpy as np
import pytest

import rnnx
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


@pytest.mark.parametrize("name", [*samples.MODULES, *samples.RECIPES])
def test_an_opened_pickle_can_be_stored_again(name):
    opened = pickle.loads(member(f"numpy/{name}.pickle"))
    again = pickle.loads(pickle.dumps(opened))
    assert_as_released(samples.SAMPLES[name].use(again), f"numpy/{name}.pickle")


@pytest.mark.parametrize("recipe", samples.RECIPES)
def test_a_model_file_goes_on(recipe, tmp_path):
    name = f"numpy/{recipe}.safetensors"
    (tmp_path / "run").write_bytes(member(name))
    assert_as_released(samples.use_file(tmp_path / "run", recipe), name)
