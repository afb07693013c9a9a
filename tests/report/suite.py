"""Runs one share of a device's tests, and tells what becomes of each."""

import collections
import sys

import pytest

from tests.report.child import tell, tell_progress


class Reporter:
    def __init__(self, done, spec, shard, shards):
        self.done, self.spec, self.shard, self.shards = int(done), spec, int(shard), int(shards)
        self.reports, self.broken = [], []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        import rnnx
        from tests.targets import found  # only now, since conftest.py may put a double in place

        def on_the_device(item):
            params = item.callspec.params if hasattr(item, "callspec") else {}
            name = params.get("device_target") or params.get("gpu_target")
            return name in found() and found()[name].device._spec == self.spec and not item.get_closest_marker("double")

        met = collections.Counter()

        def urgency(item):
            """In case the time runs out: the core and the device's own tests come first, and the files take turns."""
            group = not any(map(item.get_closest_marker, ("core", "on"))), item.path
            met[group] += 1
            return group[0], met[group]

        items[:] = sorted(filter(on_the_device, items), key=urgency)[self.shard :: self.shards][self.done :]
        tell_progress(rnnx.device(self.spec))

    def pytest_collection_finish(self, session):
        tell("left", len(session.items))
        for text in self.broken:
            tell("broken", text)

    def pytest_collectreport(self, report):
        tell("progress", "collecting a file")
        if report.failed and not self.shard and not self.done:
            self.broken.append(f"{report.nodeid}\n{report.longreprtext}")

    def pytest_runtest_logstart(self, nodeid):
        self.reports.clear()
        tell("start", nodeid)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self):
        import rnnx

        if failures := [report.longreprtext for report in self.reports if report.failed]:
            tell("failed", "\n".join(failures))
            # After a kernel's fault this ends the process, which is of no more use.
            rnnx.device(self.spec).synchronize()
        else:
            tell("skipped" if any(report.skipped for report in self.reports) else "passed")


if __name__ == "__main__":
    options = ["-q", "--capture=no", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *sys.argv[5:]], plugins=[Reporter(*sys.argv[1:5])])
    sys.exit(0 if status in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED) else status)
