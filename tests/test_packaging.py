import configparser
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT, python


def test_every_package_is_listed():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = set()
    for top, name in (("rnnx", "rnnx"), ("backends", "rnnx.backends"), ("kernels_cl", "rnnx.kernels_cl")):
        found |= {".".join([name, *file.parent.relative_to(ROOT / top).parts]) for file in (ROOT / top).rglob("*.py")}
    assert set(config["options"]["packages"].split()) == found


@pytest.mark.slow
def test_a_wheel_from_a_clone_without_links_trains(tmp_path, opencl):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("rnnx", "backends", "kernels_cl"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("backends", "kernels_cl", "__pycache__")
        )
    for file in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"rnnx"}
        kernels = {f"rnnx/{file.relative_to(ROOT).as_posix()}" for file in ROOT.glob("kernels_cl/**/*.cl")}
        assert kernels and kernels <= set(wheel.namelist())
        assert "rnnx/backends/cpu/pool.c" in wheel.namelist()
        assert "rnnx/interop/_c/templates/dialect.c" in wheel.namelist()
        wheel.extractall(site)
    result = python("-m", "rnnx", "train", "--batches", 2, cwd=tmp_path, PYTHONPATH=site, RNNX_BACKEND=opencl._spec)
    assert "validation loss" in result.stdout, result.stderr


def test_importing_touches_no_driver_and_no_other_framework():
    result = python(
        "-c", "import rnnx, sys; print({'pyopencl', 'torch', 'rich'} & set(sys.modules))", RNNX_BACKEND="nonsense"
    )
    assert result.stdout.strip() == "set()", result.stderr
