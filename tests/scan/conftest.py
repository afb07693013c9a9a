import pytest

from tests.helpers import on_one_torch_thread
from tests.scan.common import Ours, Torch


@pytest.fixture(autouse=True)
def one_thread():
    with on_one_torch_thread():
        yield


@pytest.fixture(params=[Ours, Torch])
def framework(request):
    return request.param()
