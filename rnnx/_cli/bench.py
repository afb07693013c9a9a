"""Time rnnx beside PyTorch, JAX and onnxruntime, where they are installed."""

from __future__ import annotations

import argparse
import importlib.util
import json
import platform
import statistics
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import rnnx
from rnnx._bench import race
from rnnx._bench.cases import CASES, PEERS, Sizes
from rnnx._cli import plot
from rnnx._cli.arguments import COUNT, number
from rnnx._cli.destination import check_apart, check_writable
from rnnx._files import write_atomically

_LINE = "{:13} {:17} {:9} {:>9} {:>8} {:>6}  {:12} {:>9} {:>6} {:>6}"

Row = dict[str, Any]


def _shape(text: str) -> Sizes:
    shape = tuple(int(size) if size.isdecimal() else 0 for size in text.lower().split("x"))
    if not all(shape) or not any(case.takes(shape) for case in CASES.values()):
        raise argparse.ArgumentTypeError(
            f"must be a case's sizes, such as steps x batch x inputs x hidden x layers, as 200x8x32x64x1; got {text}"
        )
    return shape


def _problems(names: list[str], shapes: list[Sizes] | None) -> list[tuple[str, Sizes]]:
    """Without names, a shape goes to every case that has so many sizes."""
    possible = [name for name, case in CASES.items() if importlib.util.find_spec(case.needs)]
    if missing := [name for name in names if name not in possible]:
        raise ValueError(f"The case {missing[0]} needs the package {CASES[missing[0]].needs}. Install it with pip.")
    pairs = [(name, shape) for name in names or possible for shape in shapes or map(_shape, CASES[name].shapes)]
    for name, shape in pairs:
        if names and not CASES[name].takes(shape):
            case, given = CASES[name], "x".join(map(str, shape))
            raise ValueError(f"{name} takes --shapes of {case.sizes}, as {case.shapes[0]}; got {given}.")
    return [(name, shape) for name, shape in pairs if CASES[name].takes(shape)]


def _case(text: str) -> str:
    if text not in CASES:
        raise argparse.ArgumentTypeError(f"must be among {', '.join(CASES)}; got {text}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    cases = "; ".join(f"{name}: {case.about}" for name, case in CASES.items())
    others = [f"for {name}, {case.sizes}" for name, case in CASES.items() if case.sizes != CASES["lstm"].sizes]
    add("cases", nargs="*", type=_case, metavar="CASE", help=cases)
    add("--shapes", nargs="+", type=_shape, metavar="TxBxIxHxL", help="; ".join([CASES["lstm"].sizes, *others]))
    add("--rounds", type=COUNT, default=5, metavar="N", help="turns for each contender (default: 5)")
    add("--seconds", type=number(float, 1e-3), default=0.25, metavar="S", help="of one turn (default: 0.25)")
    add("--json", nargs="?", const="-", metavar="FILE", help="write the results there, or to standard output")
    add("--plot", type=Path, metavar="FILE", help="draw the ratios there")


def _mebibytes(size: int | None) -> str:
    if size is None:
        return "-"
    return "<1" if size < 2**20 else f"{size / 2**20:.0f}"


def _line(row: Row) -> str:
    peer = row["peers"][row["fastest_peer"]]
    ours, theirs = _mebibytes(row["peak_bytes"]), _mebibytes(peer["peak_bytes"])
    own = f"{row['ms']:.2f}", f"{row['gflops']:.1f}", ours
    rival = row["fastest_peer"], f"{peer['ms']:.2f}", theirs
    return _LINE.format(row["case"], row["shape"], row["path"], *own, *rival, f"{row['ratio']:.2f}")


def _draw(rows: list[Row], title: str, path: Path) -> None:
    drawn = plot.figure(8, 1.2 + 0.22 * len(rows))
    axes, ratios = drawn.subplots(), [row["ratio"] for row in rows]
    colours = ["#2b7bba" if ratio >= 1 else "#d1495b" for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)  # so that a loss looks as large as the same win
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(*ratios, 1) / 1.5, max(*ratios, 1) * 1.5)
    labels = [f"{row['case']} {row['shape']}, {row['path']} / {row['fastest_peer']}" for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("the fastest peer's time over rnnx's: above 1, rnnx is ahead")
    drawn.suptitle(title, fontsize=10)
    plot.save(drawn, path)


def run(args: argparse.Namespace) -> int:
    problems = _problems(args.cases, args.shapes)
    if args.plot:
        plot.check(args.plot)
    if args.json not in (None, "-"):
        check_writable(Path(args.json), "--json")
        check_apart({"--json": Path(args.json), "--plot": args.plot})
    device, table = rnnx.device(), sys.stderr if args.json == "-" else sys.stdout
    peers = race.installed_peers(device)
    versions = {"rnnx": rnnx.__version__, "python": platform.python_version()}
    packages = [PEERS[name][0] for name in peers]
    versions |= {name: next((d.version for d in metadata.distributions(name=name)), "") for name in packages}
    print(f"device: {device}\n{', '.join(f'{name} {version}' for name, version in versions.items())}", file=table)
    print("The ratio is the fastest peer's time over rnnx's. MiB is the peak above the weights and data.\n", file=table)
    print(
        _LINE.format("case", "shape", "path", "ms", "GFLOP/s", "MiB", "fastest peer", "ms", "MiB", "ratio"), file=table
    )
    rows: list[Row] = []
    for case, shape in problems:
        own, rivals = race.contenders(device, peers, case)
        for row in race.race(own, rivals, case, shape, args.rounds, args.seconds):
            rows.append(row)
            print(_line(row), file=table, flush=True)
    summary = []
    for case, name in dict.fromkeys((row["case"], row["name"]) for row in rows):
        ratios = [row["ratio"] for row in rows if (row["case"], row["name"]) == (case, name)]
        summary.append({"case": case, "name": name, "mean": statistics.geometric_mean(ratios), "worst": min(ratios)})
    print(file=table)
    for entry in summary:
        print("{case}, {name}: mean ratio {mean:.2f}, worst {worst:.2f}".format(**entry), file=table)
    if args.json:
        about = {"device": str(device), "details": device.describe(), "versions": versions}
        text = json.dumps({**about, "results": rows, "summary": summary}, indent=2)
        if args.json == "-":
            print(text)
        else:
            write_atomically(Path(args.json), f"{text}\n".encode())
    if args.plot:
        _draw(rows, device.name, args.plot)
    return 0
