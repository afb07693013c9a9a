"""The register-resident strategy, for cells with a matrix state.

stores.py        which store each load sees
distribution.py  what runs before the loop and after it
parts.py         those as loops and matmuls of their own
dataflow.py      a step as one graph of values over the state's axes
split.py         which values need other warps' sums, and so wait until after the loop
axes.py          how threads share one axis
exports.py       where warps leave their parts of sums
layout.py        how threads share all the axes, and the cost model that chooses it
emitter.py       the C of the loop
finish.py        the C that finishes those sums
core.py          the launches of the loop itself
outside.py       the launches for all the steps at once
strategy.py      the candidates
"""
