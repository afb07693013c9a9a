"""Our prototypes and the double, held to the real cuDNN and CuPy."""

import ctypes
import inspect
import json
import subprocess
from importlib import metadata

import pytest

from rnnx.backends.cuda.cudnn import api
from tests.backends.cuda import cupy_double
from tests.helpers import python

pytestmark = pytest.mark.double

# How a type is passed, which is all that ctypes can get wrong.
CHECKS = """
#include <type_traits>
#include <cudnn_adv.h>
template <class T> using Passed = std::conditional_t<std::is_pointer_v<T>, void *,
                                  std::conditional_t<std::is_enum_v<T>, int,
                                  std::conditional_t<std::is_same_v<T, unsigned long long>, size_t, T>>>;
template <class R, class... P> auto passed(R (*)(P...)) -> Passed<R> (*)(Passed<P>...);
"""
C_TYPES = {None: "void", ctypes.c_int: "int", ctypes.c_uint: "unsigned", ctypes.c_float: "float"}


def header_errors(prototypes, constants):
    def spelled(kind):
        return "size_t" if kind is ctypes.c_size_t else C_TYPES.get(kind, "void *")

    lines = [f"static_assert(CUDNN_{name} == {value});" for name, value in constants.items()]
    for name, (result, parameters) in prototypes.items():
        ours = f"{spelled(result)} (*)({', '.join(map(spelled, parameters))})"
        lines.append(f"static_assert(std::is_same_v<decltype(passed(cudnn{name})), {ours}>);")
    folders = {
        file.locate().parent
        for wheel in ("nvidia-cudnn-cu13", "nvidia-cuda-runtime", "nvidia-cuda-crt")
        for file in metadata.files(wheel)
        if file.parent.name == "include"
    }
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", *(f"-I{folder}" for folder in folders), "-x", "c++", "-"]
    return subprocess.run(command, input=CHECKS + "\n".join(lines), capture_output=True, text=True).stderr


def test_the_prototypes_and_constants_are_the_headers():
    assert header_errors(api.PROTOTYPES, api.CONSTANTS) == ""


def test_a_wrong_prototype_or_constant_would_be_seen():
    errors = header_errors({"SetStream": (ctypes.c_int, (ctypes.c_void_p, ctypes.c_int))}, {"LSTM": 3})
    assert errors.count("static assertion failed") == 2


REAL_PARAMETERS = r"""
import inspect, json, pkgutil, re, sys

def parameters(path):
    found = pkgutil.resolve_name(path)
    if path.endswith("__"):  # a Cython operator has no signature to read
        return []
    written = re.match(r"\s*[\w.]+\((.*)\)", found.__doc__ or "")  # Cython puts a signature in the docstring
    if written:
        parts = re.sub(r"\(.*?\)|\[.*?\]", "", written[1]).split(",")
        return [re.split("[=:]", part)[0].split()[-1] for part in parts if part.strip()]
    return list(inspect.signature(found).parameters) if callable(found) else []

print(json.dumps([parameters(path) for path in sys.argv[1:]]))
"""


def test_the_double_has_only_what_cupy_has():
    ours = {"cupy.cuda.compiler.CompileException": None, "cupy.cuda.Stream.null.ptr": None}
    for module, members in cupy_double.MODULES.items():
        for member in members:
            ours[f"{module}.{member.__name__}"] = member
            for name in dir(member) if isinstance(member, type) else []:
                if not name.startswith("_") or name in ("__call__", "__add__", "__enter__"):
                    ours[f"{module}.{member.__name__}.{name}"] = getattr(member, name)
    result = python("-c", REAL_PARAMETERS, *ours)
    assert result.returncode == 0, result.stderr
    for (path, member), real in zip(ours.items(), json.loads(result.stdout), strict=True):
        if callable(member) and not path.endswith("__"):
            own, real = inspect.signature(member).parameters, [name for name in real if name not in ("self", "cls")]
            placed = [name for name, p in own.items() if p.kind is not p.KEYWORD_ONLY and name != "self"]
            assert placed == real[: len(placed)] and set(own) <= {"self", *real}, path


def test_without_a_card_the_real_cupy_gives_the_cause_and_auto_moves_on():
    if python("-c", "import cupy; cupy.cuda.runtime.getDeviceCount()").returncode == 0:
        pytest.skip("this machine has a card")
    result = python("-c", "import rnnx; print(rnnx.device('auto').backend); rnnx.device('cuda')")
    assert result.stdout in ("opencl\n", "cpu\n", "numpy\n")
    assert "DeviceError: No NVIDIA driver was found" in result.stderr.splitlines()[-1]


def test_the_real_cupy_needs_no_home_folder_and_a_bad_folder_for_it_is_named(tmp_path):
    (tmp_path / "file").touch()
    code = "from rnnx.backends.cuda import driver; driver.cupy()"
    result = python("-c", code, HOME=tmp_path / "file", CUPY_CACHE_DIR=None)
    assert result.returncode == 0, result.stderr
    assert "Set CUPY_CACHE_DIR" in python("-c", code, CUPY_CACHE_DIR=tmp_path / "file" / "cupy").stderr
