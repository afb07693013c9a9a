"""Turns fenced `math` blocks into MathML while the site is built, so that a browser needs no script and no network.

Equations are written in plain text, one to a line, because `help` shows them as they are:

    c' = gate(f) * c + gate(i) * act(W_ig x + b_ig)

`*` is the elementwise product, and a space is any other product. `_` starts a subscript and `^` a superscript, which
need braces if they are more than a word. `sum_k`, `sqrt(...)` and the names of Greek letters become their symbols.
"""

import re

from latex2mathml.converter import convert
from mkdocs.plugins import event_priority

COMMANDS = {"alpha", "beta", "eta", "pi", "sum"}
BALANCED = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*"


def _word(match):
    word = match[0]
    if word in COMMANDS:
        return rf"\{word}"
    return word if len(word) == 1 or word == "sqrt" else rf"\text{{{word}}}"


def latex(equation):
    text = re.sub(r"(?<=[\w)\]}]) (?=[\w(])", r"\\, ", equation)
    text = re.sub(r"_([A-Za-z]+)", r"_{\1}", text)
    text = re.sub(r"[A-Za-z]+", _word, text)
    text = re.sub(rf"sqrt\(({BALANCED})\)", r"\\sqrt{\1}", text)
    return text.replace("*", r"\odot")


def _format(source, *args, **kwargs):
    lines = "".join(convert(latex(line), display="block") for line in source.splitlines())
    return f'<div class="equations">{lines}</div>'


@event_priority(100)  # before mkdocstrings copies the settings for its docstrings
def on_config(config):
    fence = {"name": "math", "class": "math", "format": _format}
    config.mdx_configs["pymdownx.superfences"] = {"custom_fences": [fence]}
