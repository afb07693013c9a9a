import pytest

from tests.helpers import on_one_torch_thread


@pytest.fixture(autouse=True)
def one_thread():
    with on_one_torch_thread():
        yield
