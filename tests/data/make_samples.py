"""Writes an archive of what a release stores, and of what it computes after opening each. From the repository's root:

    git worktree add ../release 8e534fb
    PYTHONPATH=../release:. python tests/data/make_samples.py tests/data/stored-8e534fb.zip

An archive stands for users' data, so never write one again with a later version. Add another.
"""

import io
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import rnnx
from tests.data import samples


def add(archive, name, stored, results):
    buffer = io.BytesIO()
    np.savez(buffer, *results)
    archive.writestr(name, stored)
    archive.writestr(f"{name}.npz", buffer.getvalue())


def main(path):
    print(f"Storing with {Path(rnnx.__file__).parent}")
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive, tempfile.TemporaryDirectory() as folder:
        for backend, names in samples.BY_BACKEND.items():
            for name in names:
                with rnnx.use(backend):
                    rnnx.manual_seed(0)
                    original = samples.SAMPLES[name].make()
                    stored = pickle.dumps(original)
                    add(archive, f"{backend}/{name}.pickle", stored, samples.SAMPLES[name].use(original))
        for recipe in samples.RECIPES:
            with rnnx.use("numpy"):
                rnnx.manual_seed(0)
                samples.save_run(file := Path(folder, recipe), recipe)
                add(archive, f"numpy/{recipe}.safetensors", file.read_bytes(), samples.use_file(file, recipe))


if __name__ == "__main__":
    main(*sys.argv[1:])
