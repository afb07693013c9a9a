import pytest

from tests.helpers import library, on_one_torch_thread


@pytest.fixture(autouse=True)
def one_thread():
    with on_one_torch_thread():
        yield


@pytest.fixture(autouse=True)
def distributions_validate():
    """They do by default, but `torch.compile` turns that off for the rest of the process."""
    library("torch").distributions.Distribution.set_default_validate_args(True)
