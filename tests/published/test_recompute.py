"""Published cells, computed again in windows of a few positions, against PyTorch's loop."""

import pytest

from rnnx._engine import dispatch, windows
from tests.published.catalogue import PUBLISHED
from tests.published.test_published import MASKS, check


@pytest.mark.exhaustive
@pytest.mark.parametrize("masks", [MASKS[0], MASKS[-1]])
@pytest.mark.parametrize("name", PUBLISHED)
def test_recomputed(monkeypatch, name, masks):
    monkeypatch.setattr(windows, "_count", lambda positions, *memory: -(-positions // 4))
    with dispatch.recomputing(True):
        check(name, masks)
