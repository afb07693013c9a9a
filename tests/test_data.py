import numpy as np
import pytest

from rnnx import data, nn
from tests.helpers import assert_close, normal

SEQUENCES = [normal(length, 2) for length in (3, 5, 1, 0, 2, 4)]


def test_a_vocabulary_numbers_the_commonest_first_and_can_be_rebuilt():
    vocabulary = data.Vocabulary(["b", "a", "c", "a", "c", "c", "d", "<unk>"], max_size=5)
    assert vocabulary.tokens == ["<pad>", "<unk>", "c", "a", "b"] == data.Vocabulary(vocabulary.tokens).tokens
    assert vocabulary.decode(vocabulary.encode("adc")) == ["a", "<unk>", "c"] and "d" not in vocabulary
    assert data.Vocabulary("abb", min_count=2, padding=None, unknown=None).tokens == ["b"]


def test_padding_on_either_side():
    assert [a.tolist() for a in data.pad([[7], [], [8, 9]], batch_first=True)] == [
        [[7, 0], [0, 0], [8, 9]],
        [[True, False], [False, False], [True, True]],
    ]
    batch, mask = data.pad([np.array([7], np.uint8), np.array([8, 9], np.uint8)], side="left", value=-100)
    assert batch.tolist() == [[-100, 8], [7, 9]] and mask.tolist() == [[False, True], [True, True]]


def test_packed_rows_give_each_sequence_its_own_outputs():
    layer, (x, mask, reset) = nn.GRU(2, 3, bidirectional=True), data.pack(SEQUENCES, 5)
    assert x.shape == (5, 3, 2) and mask.all() and reset.sum() == 5
    assert_close(layer(x, mask=mask, reset=reset)[0], data.pack([layer(s)[0] for s in SEQUENCES], 5)[0])


def test_batches_hold_every_sequence_once_among_its_like():
    lengths = np.random.default_rng(0).integers(0, 50, 103)
    first, again, other = (data.batch_by_length(lengths, 10, seed=seed) for seed in (1, 1, 2))
    assert sorted(np.concatenate(first)) == list(range(103)) and sum(np.ptp(lengths[b]) for b in first) < 50
    assert np.concatenate(first).tolist() == np.concatenate(again).tolist() != np.concatenate(other).tolist()
    assert [batch.tolist() for batch in data.batch_by_length([3, 1, 2], 2)] == [[1, 2], [0]]


def test_each_window_continues_the_last():
    windows = [(x.T.tolist(), y.T.tolist()) for x, y in data.Streams(np.arange(9), 2, 2)]
    assert windows == [([[0, 1], [4, 5]], [[1, 2], [5, 6]]), ([[2], [6]], [[3], [7]])]


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: data.pad([]), "got none"),
        (lambda: data.pad([1, 2]), "single numbers"),
        (lambda: data.pad([[1]], side="up"), "'up'"),
        (lambda: data.pad([normal(2, 3), normal(2, 4)]), r"\(3,\), \(4,\)"),
        (lambda: data.pad([["a"]]), "numbers"),
        (lambda: data.pack(SEQUENCES, 4), "Sequence 1 has 5 steps"),
        (lambda: data.batch_by_length([1], 0), "batch must be.*got 0"),
        (lambda: data.Streams(np.arange(5), 3, 2), "at least 6 steps; got 5"),
        (lambda: data.Vocabulary("ab").decode([4]), "got 4"),
        (lambda: data.Vocabulary("ab", unknown=None).encode("c"), "'c' is not in the vocabulary"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises((ValueError, KeyError), match=message):
        action()
