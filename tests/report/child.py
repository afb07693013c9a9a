"""A part of the report in a process of its own, which may crash or hang, and how it talks to its parent."""

import collections
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time

PATIENCE = 90  # seconds of silence that are a hang, and always so at the start, while a process loads its libraries
_MARK = "gpu-report: "


def tell(kind, text=""):
    """From the child. Whatever else it prints is kept only to explain a crash."""
    print(f"\n{_MARK}{json.dumps([kind, str(text)])}", flush=True)


def tell_progress(device):
    """In the child: tells of each kernel that is built and each candidate that is timed, so that slow is not hung."""
    from rnnx.backends.runtime import tuner

    def telling(function, what):
        def told(*args, **kwargs):
            result = function(*args, **kwargs)
            tell("progress", what)
            return result

        return told

    type(device).build = telling(type(device).build, "the build of a kernel")
    tuner._time = telling(tuner._time, "a timing of the autotuner")


def open_device():
    """In the child: the device that RNNX_BACKEND chooses."""
    import rnnx

    if os.environ.get("RNNX_TEST_DOUBLE"):
        from tests.backends.cuda import doubles

        doubles.install()
    return rnnx.device()


class Child:
    """Iterating runs the module, and gives each (kind, text) that it tells, until it ends or is stopped."""

    def __init__(self, module, arguments, deadline, patience, variables=()):
        self._command = [sys.executable, "-X", "faulthandler", "-m", f"tests.report.{module}", *map(str, arguments)]
        self._deadline, self._patience, self._variables = deadline, patience, dict(variables)
        self._last_lines = collections.deque(maxlen=30)
        self.ending, self.out_of_time = "", False  # `ending` says how it ended, if not well

    @property
    def log(self):
        return "".join(f"    {line}" for line in self._last_lines)

    def _read(self, process, messages):
        with process.stdout:
            for line in process.stdout:
                if line.startswith(_MARK):
                    messages.put(json.loads(line.removeprefix(_MARK)))
                elif line.strip():
                    self._last_lines.append(line)
        process.wait()
        messages.put(None)

    def _time_left(self):
        return max(0, self._deadline - time.monotonic())

    def __iter__(self):
        messages, patience = queue.SimpleQueue(), PATIENCE
        process = subprocess.Popen(
            self._command,
            env=os.environ | self._variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        threading.Thread(target=self._read, args=(process, messages), daemon=True).start()
        try:
            while message := messages.get(timeout=min(patience, self._time_left())):
                patience = patience if message[0] == "progress" else self._patience
                yield message
            self.ending = f"its process ended with status {process.returncode}" if process.returncode else ""
        except queue.Empty:
            self.out_of_time = not self._time_left()
            self.ending = "the time ran out" if self.out_of_time else f"it hung for {patience:g} s"
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may not die
                process.wait(0.5)
