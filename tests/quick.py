"""The quick suite, which `make test` runs. A new test is in it unless these rules leave it out.

Time: mark a test whose cases together take more than about 2 s with a cold cache.
`@pytest.mark.slow` leaves it out, and `@pytest.mark.slow(keep=3)` keeps three evenly spaced cases on each device.

Devices: a case runs on NumPy and on one more device, however many drivers are installed. That is the device that rnnx
chooses, or `cpu` if the test is not for that one. Where rnnx chooses OpenCL on the processor, whose builds are slow,
it gets only the `core` tests. The sweeps that force a GPU's strategy run on PoCL.
"""

import collections

import rnnx
from tests.targets import GPU_SCHEDULE, found


def select(items):
    chosen = next(name for name, target in found().items() if target.device is rnnx.device("auto"))
    candidates = [item for item in items if _has_a_quick_device(item, chosen)]
    slow_cases = collections.defaultdict(list)
    for item in candidates:
        if item.get_closest_marker("slow"):
            slow_cases[item.parent, item.originalname, _parameter(item, "device_target")].append(item)
    kept = {item for cases in slow_cases.values() for item in _evenly_spaced(cases)}
    return [item for item in candidates if item in kept or not item.get_closest_marker("slow")]


def _parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def _has_a_quick_device(item, chosen):
    name, only = _parameter(item, "device_target"), item.get_closest_marker("on")
    if name in (None, "numpy"):
        return _parameter(item, "gpu_target") in (None, GPU_SCHEDULE)
    takes_any_test = chosen == "cpu" or found()[chosen].gpu
    is_for_chosen = (not only or chosen in only.args) and (takes_any_test or item.get_closest_marker("core"))
    return name == (chosen if is_for_chosen else "cpu")


def _evenly_spaced(cases):
    keep = cases[0].get_closest_marker("slow").kwargs.get("keep", 0)
    return [cases[number * len(cases) // keep] for number in range(keep)]
