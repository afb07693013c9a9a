"""Has Python report each instruction of a frame to that frame's trace function.

Since Python 3.12, `f_trace_opcodes` is a setting of the code, which any thread that runs it untraced turns off. So
there the events come from `sys.monitoring`, and stay on until no thread is observed.
"""

from __future__ import annotations

import sys
import threading
import types

if sys.version_info < (3, 12):

    def start() -> None:
        pass

    def follow(frame: types.FrameType) -> None:
        frame.f_trace_opcodes = True

    def stop() -> None:
        pass

else:
    _lock = threading.RLock()
    _threads: set[int] = set()
    _followed: dict[int, types.CodeType] = {}
    _tool: int | None = None

    def _on_instruction(code: types.CodeType, offset: int) -> None:
        frame = sys._getframe(1)
        if (instruction := getattr(frame.f_trace, "instruction", None)) is not None:
            instruction(frame, offset)

    def start() -> None:
        global _tool
        with _lock:
            _threads.add(threading.get_ident())
            if _tool is None:
                tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool) is None)
                sys.monitoring.use_tool_id(tool, "rnnx")
                sys.monitoring.register_callback(tool, sys.monitoring.events.INSTRUCTION, _on_instruction)
                _tool = tool

    def follow(frame: types.FrameType) -> None:
        code = frame.f_code
        with _lock:
            if id(code) not in _followed and _tool is not None:
                sys.monitoring.set_local_events(_tool, code, sys.monitoring.events.INSTRUCTION)
                _followed[id(code)] = code

    def stop() -> None:
        with _lock:
            _threads.discard(threading.get_ident())
            while _followed and not _threads and _tool is not None:
                sys.monitoring.set_local_events(_tool, _followed.popitem()[1], 0)
