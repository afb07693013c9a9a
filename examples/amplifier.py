"""Learns a guitar amplifier's distortion, exports it as C, and plays a WAV file through that.

    python examples/amplifier.py

The guitar and the amplifier are made up: plucked strings, through a stage that clips, sags and filters. It needs `cc`.
The folder then has amp.c, amp.h, clean.wav, played.wav, and the program `amplifier`, from amplifier.c beside this file.
"""

import argparse
import subprocess
import wave
from pathlib import Path

import numpy as np

import rnnx
from rnnx import nn, optim

RATE = 44_100
WINDOW, WARM_UP = 400, 100  # the samples of a training example, and those at its start that only settle the state


def guitar(rng: np.random.Generator, seconds: float) -> np.ndarray:
    """Four notes to a second, of any loudness, each with overtones that die away."""
    time, overtones = np.arange(RATE // 4)[:, None] / RATE, np.arange(1, 9)
    notes = []
    for _ in range(round(4 * seconds)):
        pitch = 82.4 * 2 ** (rng.integers(36) / 12)
        partials = np.sin(2 * np.pi * pitch * overtones * time) * np.exp(-5 * overtones * time) / overtones
        notes.append(rng.uniform(0.05, 0.5) * partials @ rng.uniform(0.3, 1, len(overtones)))
    return np.concatenate(notes).astype("float32")


def amplifier(signal: np.ndarray) -> np.ndarray:
    """A loud signal shifts the valve's bias, and the tone control takes off the highest overtones."""
    bias, tone, output = 0.0, 0.0, np.empty_like(signal)
    for t, sample in enumerate(signal.tolist()):
        clipped = np.tanh(12 * sample - bias)
        bias += 0.05 * (max(clipped, 0) - bias)
        output[t] = tone = tone + 0.3 * (0.7 * clipped - tone)
    return output


def train(rng: np.random.Generator, updates: int) -> nn.Sequencer:
    clean = guitar(rng, 10)
    distorted = amplifier(clean)
    model = nn.Sequencer(nn.LSTM(1, 16), nn.Linear(16, 1))
    adam = optim.Adam(model.parameters())
    for update in range(updates):
        windows = np.arange(WINDOW)[:, None, None] + rng.integers(len(clean) - WINDOW, size=(32, 1))
        adam.lr = 0.03 * (1 - update / updates)
        adam.zero_grad()
        nn.mse_loss(model(clean[windows])[0][WARM_UP:], distorted[windows][WARM_UP:]).backward()
        optim.clip_grad_norm_(model.parameters(), 0.1)
        adam.step()
    return model


def play(folder: Path, signal: np.ndarray) -> np.ndarray:
    """Through the C program, as WAV files of 16 bits."""
    with wave.open(str(folder / "clean.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.round(signal * 32768).clip(-32768, 32767).astype("int16").tobytes())
    program = Path(__file__).resolve().with_suffix(".c")
    subprocess.run(["cc", "-O2", "-I.", program, "amp.c", "-o", "amplifier"], cwd=folder, check=True)
    subprocess.run(["./amplifier", "clean.wav", "played.wav"], cwd=folder, check=True)
    with wave.open(str(folder / "played.wav")) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "int16") / 32768


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("build/amplifier"), help="a folder")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    rnnx.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    print(rnnx.interop.to_c(train(rng, args.updates), args.out / "amp.c"))

    clean = guitar(rng, 2)
    want = amplifier(clean)
    louder = clean * (clean @ want) / (clean @ clean)
    ours, baseline = (np.square(got - want).sum() / np.square(want).sum() for got in (play(args.out, clean), louder))
    print(f"error to signal of {args.out / 'played.wav'}: {ours:.4f}, against {baseline:.4f} for the best plain gain")


if __name__ == "__main__":
    main()
