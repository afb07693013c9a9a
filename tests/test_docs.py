import re
from unittest import mock

import pytest

import rnnx
from rnnx._compiler.ir import printing
from rnnx._engine import fused
from tests.helpers import ROOT, library

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(snippets(page))
    for name in re.findall(r"^import (\w+)", code, re.MULTILINE):
        library(name)
    exec(compile(code, page, "exec"), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "interface.md").read_text()
    modules = (rnnx, rnnx.nn, rnnx.optim, rnnx.data, rnnx.interop, rnnx.distributed)
    assert [name for module in modules for name in module.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


def test_the_architecture_shows_the_graph_and_the_plan_that_an_lstm_has():
    with mock.patch.object(fused, "plan", wraps=fused.plan) as spy:
        rnnx.nn.LSTM(3, 8)(rnnx.ones(2, 2, 3))
    graph, wanted = spy.call_args.args
    text = (ROOT / "docs" / "architecture.md").read_text()
    for shown in (printing.graph_text(graph), *map(printing.loop_text, fused.plan(graph, wanted).loops)):
        assert f"```text\n{shown}\n```" in text
