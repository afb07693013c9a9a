"""A server of many streams through one model. Streams join and leave, and each gets what it would get alone.

    python examples/serve.py

The states lie in a pool on the device. A tick gathers those of the streams that have a frame, steps, and scatters them
back. It is one captured function, whatever the number of streams.
"""

import argparse
import time

import numpy as np

import rnnx
from rnnx import nn

FEATURES, HIDDEN, LAYERS = 40, 128, 2


class Server:
    def __init__(self, model: nn.Sequencer, capacity: int) -> None:
        self.model = model
        self.h, self.c = (rnnx.zeros(LAYERS, capacity, HIDDEN) for _ in range(2))
        self.free_slots = list(range(capacity))

    def join(self) -> int:
        """A new stream's slot, whose state is zeros."""
        slot = self.free_slots.pop()
        self.h[:, slot] = self.c[:, slot] = 0
        return slot

    def leave(self, slot: int) -> None:
        self.free_slots.append(slot)

    @rnnx.capture
    @rnnx.no_grad()
    def tick(self, slots: rnnx.Tensor, frames: rnnx.Tensor) -> rnnx.Tensor:
        """slots (streams,) and frames (streams, FEATURES) -> each stream's output."""
        y, ((h, c),) = self.model.step(frames, ((self.h[:, slots], self.c[:, slots]),))
        self.h[:, slots], self.c[:, slots] = h, c
        return y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=300)
    parser.add_argument("--capacity", type=int, default=64)
    args = parser.parse_args()
    rnnx.manual_seed(0)
    model = nn.Sequencer(nn.LSTM(FEATURES, HIDDEN, LAYERS), nn.Linear(HIDDEN, 2)).eval()
    server, rng = Server(model, args.capacity), np.random.default_rng(0)
    streams = [rng.standard_normal((rng.integers(1, 60), FEATURES), np.float32) for _ in range(args.streams)]

    outputs: list[list[np.ndarray]] = [[] for _ in streams]
    waiting, slot_of, seconds = list(range(len(streams))), dict[int, int](), []
    while waiting or slot_of:
        for _ in range(min(rng.poisson(2), len(waiting), len(server.free_slots))):
            slot_of[waiting.pop()] = server.join()
        if not (ready := [stream for stream in slot_of if rng.random() < 0.8]):  # the others' frames are late
            continue
        slots = np.array([slot_of[stream] for stream in ready])
        frames = np.stack([streams[stream][len(outputs[stream])] for stream in ready])
        start = time.perf_counter()
        results = server.tick(slots, frames).numpy()
        seconds.append(time.perf_counter() - start)
        for stream, y in zip(ready, results, strict=True):
            outputs[stream].append(y)
            if len(outputs[stream]) == len(streams[stream]):
                server.leave(slot_of.pop(stream))

    with rnnx.no_grad():
        alone = [model(stream[:, None])[0].numpy()[:, 0] for stream in streams]
    error = max(np.abs(np.stack(served) - own).max() for served, own in zip(outputs, alone, strict=True))
    print(f"{len(streams)} streams took {len(seconds)} ticks, of {1e6 * np.median(seconds):.0f} us at the median")
    largest = np.abs(np.vstack(alone)).max()
    print(f"largest difference from each stream alone: {error:.9f}, in outputs of up to {largest:.3f}")


if __name__ == "__main__":
    main()
