"""What the parts of the CuPy double share: the cards, their contexts, and the streams that work is queued on.

Work runs as it is queued, but a card admits to finishing it only when the host waits. So every wait can be counted.
"""

import os
import threading
import time

CORES, MEMORY = 8, 1 << 30
PROPERTIES = {
    "name": b"Test double",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": CORES,
    "cooperativeLaunch": 1,
    "maxThreadsPerBlock": 1024,
    "sharedMemPerBlock": 48 << 10,
    "sharedMemPerBlockOptin": 96 << 10,
    "totalGlobalMem": MEMORY,
}
NOT_READY = 600
counts = {"waits": 0, "launches": 0, "matmuls": 0, "graphs": 0}


class _Machine:
    cards = 1
    computes = True  # off, to time the host alone
    busy_until = 0.0  # by time.monotonic(): the card works till then, whoever waits
    fault = 0  # the status of a kernel that has crashed
    queued = finished = 0

    def __init__(self):
        self.contexts = set()  # the cards on which this process has one
        self.streams = []  # the address of each that work has gone to in turn
        self.waits_between = []  # (a stream's address, that of the one that it waited for)
        self.process = None  # that first called the driver


class _Thread(threading.local):
    card = None  # whose context is current

    def __init__(self):
        self.streams = []


machine, _thread = _Machine(), _Thread()


def _call_driver():
    machine.process = machine.process or os.getpid()
    if machine.process != os.getpid():
        raise RuntimeError("cudaErrorInitializationError: initialization error")


def ctxGetCurrent():  # noqa: N802 (CuPy's name)
    return 0 if _thread.card is None else 1000 + _thread.card


def getDevice():  # noqa: N802 (CuPy's name)
    return _thread.card or 0


def setDevice(device):  # noqa: N802 (CuPy's name)
    """As since CUDA 12, this opens a context."""
    _call_driver()
    assert 0 <= device < machine.cards
    machine.contexts.add(device)
    _thread.card = device


def getDeviceCount():  # noqa: N802 (CuPy's name)
    _call_driver()
    return machine.cards


def getDeviceProperties(device):  # noqa: N802 (CuPy's name)
    return dict(PROPERTIES)


def check_active():
    assert _thread.card is not None and _thread.streams, "a card and its stream must be current"


def refuse_capture(what):
    """For what CUDA or CuPy cannot put in a graph."""
    check_active()
    stream = _thread.streams[-1]
    if stream._captured is not None:
        stream._spoilt = True
        raise RuntimeError(f"cudaErrorStreamCaptureUnsupported: {what} while the stream is capturing")


def queue(work):
    """`work` is a function of nothing."""
    machine.queued += 1
    if _thread.streams and machine.streams[-1:] != [_thread.streams[-1].ptr]:
        machine.streams.append(_thread.streams[-1].ptr)
    if machine.computes:
        work()


def launch(work):
    """Queues a kernel on the current stream, or adds it to the graph that the stream is capturing."""
    check_active()
    counts["launches"] += 1
    captured = _thread.streams[-1]._captured
    if captured is None:
        queue(work)
    else:
        captured.append(work)


def wait(position=None):
    """Blocks until the work up to `position` in the queue is done, or all of it."""
    refuse_capture("a wait")
    position = machine.queued if position is None else position
    if position > machine.finished:
        assert time.monotonic() >= machine.busy_until, "this wait would be deaf to Ctrl-C"
        counts["waits"] += 1
        machine.finished = position
    if machine.fault:
        raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def current_stream():
    return _thread.streams[-1]


def get_current_stream(device_id=-1):
    return _thread.streams[-1] if _thread.streams else Stream.null


class Event:
    def __init__(self):
        self.ptr, self._position, self._asked_at = self, machine.queued, None

    def synchronize(self):
        wait(self._position)


def eventQuery(event):  # noqa: N802 (CuPy's name)
    """To ask again, with nothing queued since, is to wait."""
    if machine.fault:
        return machine.fault
    if event._asked_at == machine.queued and time.monotonic() >= machine.busy_until:
        event.synchronize()
    event._asked_at = machine.queued
    return 0 if event._position <= machine.finished else NOT_READY


class Graph:
    """As a real one, it holds addresses, and keeps no memory alive."""

    _kernels = ()

    def launch(self, stream=None):
        refuse_capture("a graph's launch")
        assert stream in (None, _thread.streams[-1])
        counts["graphs"] += 1
        queue(lambda: [work() for work in self._kernels])


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self._blocking, self._captured, self._spoilt = 0 if null else id(self), not non_blocking, None, False

    def __enter__(self):
        _thread.streams.append(self)

    def __exit__(self, *error):
        _thread.streams.pop()

    def record(self, event=None):
        refuse_capture("an event that the host reads")
        event = Event()
        event._stream = self.ptr
        return event

    def wait_event(self, event):
        machine.waits_between.append((self.ptr, event._stream))

    @classmethod
    def from_external(cls, obj):
        stream = cls()
        version, stream.ptr = obj.__cuda_stream__()
        assert version == 0
        return stream

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        assert not self._blocking, "any thread's use of the default stream would spoil this capture"
        assert self._captured is None
        self._captured, self._spoilt = [], False

    def end_capture(self):
        kernels, self._captured = self._captured, None
        if self._spoilt:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated: operation failed due to a previous error")
        graph = Graph()
        graph._kernels = kernels
        return graph


Stream.null = Stream(null=True)
