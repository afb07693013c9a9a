"""Builds an export with a small driver, and feeds it through pipes."""

import os
import re
import shutil
import subprocess

import numpy as np

import rnnx
from rnnx import interop, nn
from tests.helpers import array, assert_close, need

STEPS = 50
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
QUICK = ["gcc", "-std=c99", "-O0", "-march=native", *STRICT]
OPTIMISED = ["gcc", "-std=c99", "-O2", "-march=native", *STRICT]
SANITISED = ["gcc", "-std=c99", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *STRICT]

# Each array is a block of its own, so that a sanitiser sees any access beyond it. The first half goes step by step.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

int main(void)
{{
    model_state *state = (model_state *)malloc(model_state_size());
    int failed = 0;
    {allocate}
    model_reset(state);
    for (size_t t = 0; t < {steps} / 2; ++t) failed |= model_step(state, {arguments});
    {{ const size_t t = {steps} / 2; failed |= model_run(state, {arguments}, {steps} - t); }}
    {finish}
    free(state);
    return failed;
}}
"""


def tool(name):
    need(name, shutil.which(name))
    return name


def write_driver(folder, steps):
    header = (folder / "model.h").read_text()
    parameters = re.findall(r"(const )?(\w+) \*", re.search(r"int model_step\(model_state \*state, (.*)\)", header)[1])
    sizes = re.findall(r"#define (MODEL_(?:IN|OUT)PUTS\w*)", header)
    allocate, arguments, finish = [], [], []
    for number, ((is_input, kind), size) in enumerate(zip(parameters, sizes, strict=True)):
        name, count = f"array{number}", f"{steps} * {size}"
        allocate.append(f"{kind} *{name} = ({kind} *)calloc({count}, 4);")
        if is_input:
            allocate.append(f"if (fread({name}, 4, {count}, stdin) != {count}) abort();")
        else:
            finish.append(
                f"for (int i = 0; i < {count}; ++i) {{ float y = (float){name}[i]; fwrite(&y, 4, 1, stdout); }}"
            )
        arguments.append(f"{name} + t * {size}")
        finish.append(f"free({name});")
    parts = {"allocate": "\n".join(allocate), "arguments": ", ".join(arguments), "finish": "\n".join(finish)}
    (folder / "main.c").write_text(DRIVER.format(steps=steps, **parts))


def in_order(values):
    return [array(values[key]) for key in sorted(values)] if isinstance(values, dict) else [array(values)]


def run(folder, x, compiler=QUICK, runner=(), status=0):
    """The outputs of folder/model.c for an x of (steps, 1, ...), flat and one after another."""
    parts = in_order(x)
    write_driver(folder, len(parts[0]))
    subprocess.run([tool(compiler[0]), *compiler[1:], "main.c", "model.c", "-o", "main"], cwd=folder, check=True)
    data = b"".join(part.astype(np.float32 if part.dtype.kind == "f" else np.int32).tobytes() for part in parts)
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # which a container may not allow
    done = subprocess.run([*runner, "./main"], cwd=folder, input=data, capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (status, b"")
    return np.frombuffer(done.stdout, np.float32)


def stepped(model, x):
    """The same, by `model.step`."""
    model, state, outputs = nn.Sequencer(model) if isinstance(model, nn.Cell) else model, None, []
    model.eval()
    with rnnx.no_grad():
        for t in range(len(in_order(x)[0])):
            y, state = model.step({key: part[t] for key, part in x.items()} if isinstance(x, dict) else x[t], state)
            outputs.append(in_order(y))
    return np.concatenate([np.stack(steps).reshape(-1) for steps in zip(*outputs, strict=True)])


def check(model, x, folder, compiler=QUICK):
    interop.to_c(model, folder / "model.c", example=x)
    assert_close(run(folder, x, compiler), stepped(model, x), 1e-5)
