"""The C interface, the names in it, and what is refused."""

import re
import subprocess

import numpy as np
import pytest

import rnnx
from rnnx import interop, nn
from tests.helpers import assert_close, normal
from tests.interop.c.common import OPTIMISED, QUICK, SANITISED, STEPS, STRICT, run, stepped, tool
from tests.interop.c.test_cells import FEATURES, TOKENS, Function


def printed(folder, main, *sources):
    (folder / "main.c").write_text(f"#include <stdio.h>\n#include <string.h>\n{main}\n")
    subprocess.run([tool("gcc"), *QUICK[1:], "main.c", *sources, "-o", "main"], cwd=folder, check=True)
    return subprocess.run(["./main"], cwd=folder, check=True, capture_output=True, text=True).stdout.split()


def test_two_models_link_and_the_headers_use_works(tmp_path):
    models = {"amp": nn.Sequencer(nn.LSTM(1, 4), nn.Linear(4, 1)), "other": nn.GRU(1, 1)}
    main = '#include "amp.h"\n#include "other.h"\nint main(void) {'
    want = []
    for name, model in models.items():
        report = interop.to_c(model, tmp_path / f"{name}.c")
        header = (tmp_path / f"{name}.h").read_text()
        use = re.findall(r"^ \*     (.*)", header, re.MULTILINE)
        assert (
            len(use) == 5 and f"{report.state_bytes:,} bytes" in header and f"{report.weight_bytes:,} bytes" in header
        )
        main += "{" + "\n".join(use) + f'\nprintf("%g %d ", y[0], (int){name}_state_size()); }}'
        want += [stepped(model, np.zeros((100, 1, 1), "float32"))[-1], report.state_bytes]
    assert_close(list(map(float, printed(tmp_path, main + "}", "amp.c", "other.c"))), want, 1e-5)


def test_it_has_no_writable_global_and_calls_no_library(tmp_path):
    interop.to_c(nn.Sequencer(nn.Embedding(9, 5), nn.LSTM(5, 40), nn.LayerNorm(40), nn.GELU()), tmp_path / "model.c")
    subprocess.run([tool("gcc"), *OPTIMISED[1:], "-Wstack-usage=1024", "-c", "model.c"], cwd=tmp_path, check=True)
    symbols = subprocess.run(["nm", "model.o"], cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    outside = {name for kind, name in re.findall(r" (\w) (\S+)$", symbols, re.MULTILINE) if kind not in "tr"}
    own = {"model_state_size", "model_reset", "model_step", "model_run"}
    assert outside - {"memset", "memcpy", "memmove", "__stack_chk_fail", "_GLOBAL_OFFSET_TABLE_"} == own


def test_a_bad_id_changes_nothing(tmp_path):
    model = nn.Sequencer(nn.Embedding(11, 3), nn.LSTM(3, 4), nn.Linear(4, 1))
    interop.to_c(model, tmp_path / "model.c")
    main = """#include "model.h"
    int main(void) {
        const int32_t ids[] = {3, 11, -1, INT32_MAX, INT32_MIN, 10};
        float y[6] = {0};
        model_state state;
        model_reset(&state);
        for (int t = 0; t < 6; ++t) printf("%d ", model_step(&state, ids + t, y + t));
        printf("%d ", model_run(&state, ids + 1, y + 1, 5));
        for (int t = 0; t < 6; ++t) printf("%g ", y[t]);
    }"""
    words, (first, second) = printed(tmp_path, main, "model.c"), stepped(model, np.array([[3], [10]]))
    assert words[:7] == list("0111101")
    assert_close(np.float32(words[7:]), np.float32([first, 0, 0, 0, 0, second]), 1e-5)


@pytest.mark.parametrize(
    "function, good, bad",
    [
        (lambda ids: rnnx.arange(11.0)[ids - 5], 0, 16),
        (lambda ids: nn.functional.one_hot(ids, 11).float(), 10, 11),
        (lambda ids: (ids * 1000 % 7).float(), 16_000, 17_001),  # which float32 could not hold
    ],
)
def test_ids_are_checked_wherever_they_go(function, good, bad, tmp_path):
    model, x = nn.Sequencer(Function(function)), TOKENS.copy()
    interop.to_c(model, tmp_path / "model.c", example=x)
    x[7] = good
    assert_close(run(tmp_path, x), stepped(model, x), 0)
    x[7] = bad
    run(tmp_path, x, SANITISED, status=1)


def test_a_singular_matrix_fails_its_step(tmp_path):
    interop.to_c(nn.Sequencer(Function(rnnx.linalg.inv)), tmp_path / "model.c", example=normal(1, 1, 2, 2))
    assert run(tmp_path, np.float32([[[[0, 2], [4, 0]]], [[[1, 2], [2, 4]]]]), status=1).tolist()[:4] == [
        0,
        0.25,
        0.5,
        0,
    ]


class Fading(nn.Cell):
    def forward(self, x, h):
        return 0.9 * h + x


@pytest.mark.parametrize("flags", [[], ["-DRNNX_PLAIN_C"]], ids=["vectors", "plain"])
def test_silence_ends_in_zeros_and_the_callers_subnormals_stay(flags, tmp_path):
    interop.to_c(Fading(1), tmp_path / "model.c", example=normal(1, 1, 1))
    main = """#include "model.h"
    int main(void) {
        model_state state;
        volatile float tiny = 1e-40f;
        int subnormals = 0;
        float x = 1, y;
        model_reset(&state);
        for (int t = 0; t < 2000; ++t, x = 0) { model_step(&state, &x, &y); subnormals += y > 0 && y < 1.17e-38f; }
        printf("%d %g %d", subnormals, y, tiny * 2 > 0);
    }"""
    assert printed(tmp_path, main, "model.c", *flags) == ["0", "0", "1"]


@pytest.mark.parametrize(
    "stem, prefix",
    [
        ("my-amp v2", "my_amp_v2"),
        ("3d", "model_3d"),
        ("int", "int"),
        ("é", "e"),
        ("音", "model"),
        ('a"\n#error $x', "a_error_x"),
    ],
)
def test_a_stem_stays_a_name(stem, prefix, tmp_path):
    interop.to_c(nn.RNN(1, 2), tmp_path / f"{stem}.c")
    assert (
        f"int {prefix}_step({prefix}_state *state, const float *x, float *y);" in (tmp_path / f"{stem}.h").read_text()
    )
    subprocess.run([tool("gcc"), "-std=c99", *STRICT, "-fsyntax-only", f"{stem}.c"], cwd=tmp_path, check=True)


def test_keys_stay_names(tmp_path):
    keys = ["a b", "a-b", "A_B", "a_b_1", "", "*/\n#error", "state", "int", "ü", "$x", "??/"]
    x = {key: normal(STEPS, 1, 2, seed=seed) for seed, key in enumerate(keys)}
    model = nn.Sequencer(Function(lambda x: {key: x[key] * number for number, key in enumerate(keys)}))
    interop.to_c(model, tmp_path / "model.c", example=x)
    assert_close(run(tmp_path, x), stepped(model, x), 1e-6)


class Noisy(nn.Cell):
    def forward(self, x, h):
        return h + x + rnnx.rand_like(h)


class Attending(nn.Cell):
    def forward(self, x, h, context):
        return h + x * context


class Branching(nn.Cell):
    def forward(self, x, h):
        return h + x if x.sum() > 0 else h


def hooked():
    layer = nn.GRU(5, 5)
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: nn.LSTM(5, 3, bidirectional=True), "LSTM .* looks ahead"),
        (lambda: nn.BiSequencer(nn.GRUCell(5, 3)), "BiSequencer .* looks ahead"),
        (lambda: Noisy(5), "Noisy .* draws random numbers"),
        (lambda: Attending(5), "Attending .* needs a context"),
        (lambda: Branching(5), "Branching .* cannot be written as C"),
        (hooked, "GRU .* forward hook"),
    ],
)
def test_a_refusal_names_the_member_and_writes_nothing(make, words, tmp_path):
    (tmp_path / "model.c").write_text("earlier")
    model = nn.Sequencer(nn.GRUCell(5, 5), nn.Sequencer(nn.Tanh(), make()))
    with pytest.raises(ValueError, match=words) as refusal:
        interop.to_c(model, tmp_path / "model.c", example=FEATURES)
    assert "(the member '1.1')" in str(refusal.value) and model.training
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"model.c": "earlier"}


@pytest.mark.parametrize(
    "name, options, words",
    [
        ("model.h", {}, "path for the source"),
        ("taken.c", {}, "path for the source"),
        ("model.c", {"weights": "int4"}, "'float32' or 'int8'; got 'int4'"),
        ("model.c", {"example": normal(4, 1, 6)}, "input_size = 5"),
        ("model.c", {"example": normal(5)}, "axes for the steps and batch"),
        ("model.c", {"example": FEATURES[:0], "weights": "int8"}, "above 0"),
    ],
)
def test_bad_arguments(name, options, words, tmp_path):
    (tmp_path / "taken.h").mkdir()
    with pytest.raises(ValueError, match=words):
        interop.to_c(nn.GRU(5, 3), tmp_path / name, **options)
    assert [file.name for file in tmp_path.iterdir()] == ["taken.h"]


def test_the_file_is_the_same_from_any_device(device, tmp_path):
    texts = []
    for chosen in (device, "numpy"):
        with rnnx.use(chosen):
            model = nn.Sequencer(nn.Embedding(11, 5), nn.GRU(5, 4))
            model.load_state_dict({name: normal(*weight.shape) for name, weight in model.state_dict().items()})
            interop.to_c(model, tmp_path / "model.c", example=TOKENS, weights="int8")
        texts.append((tmp_path / "model.c").read_text())
    assert texts[0] == texts[1]
