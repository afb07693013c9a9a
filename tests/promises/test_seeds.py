"""A seed keeps the weights, masks, draws and samples that it gave in the last release."""

import json

import pytest

from tests.helpers import assert_close
from tests.promises import seeded

PINNED = json.loads(seeded.PINNED.read_text())


@pytest.mark.parametrize("name", seeded.WEIGHTS)
def test_initial_weights_with_their_names_and_order(name):
    assert list(seeded.numbers(name).items()) == list(PINNED[name].items())


@pytest.mark.parametrize("name", seeded.DRAWS)
def test_draws_and_dropout_masks(name):
    assert_close(list(seeded.numbers(name).values()), list(PINNED[name].values()), 1e-5)


def test_a_training_run_and_its_samples(tmp_path):
    assert seeded.trained_and_sampled(tmp_path) == PINNED["commands"]
