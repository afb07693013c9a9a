import re

import pytest

import rnnx
from tests.helpers import ROOT, library, need, python
from tests.targets import found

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
    modules = (rnnx, rnnx.linalg, rnnx.nn, rnnx.optim, rnnx.data, rnnx.interop, rnnx.distributed)
    missing = [name for module in modules for name in module.__all__ if not re.search(rf"[`.]{name}\b", text)]
    assert not missing, "docs/interface.md must list every public name"


def test_the_architecture_shows_what_rnnx_debug_prints():
    page = ROOT / "docs" / "architecture.md"
    need("cpu", "cpu" in found())
    printed = python("-c", snippets(page)[0], RNNX_DEBUG="graph,plan,source", RNNX_BACKEND="cpu").stderr
    shown = re.findall(r"^```(text|c)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert len(shown) >= 4
    unindented = re.sub(r"(?m)^ +", "", printed)
    for language, text in shown:
        assert text in (printed if language == "text" else unindented)


def test_the_files_that_the_contributors_pages_name_exist():
    files = [str(file) for top in ("rnnx", "backends", "kernels_cl", "tests") for file in (ROOT / top).rglob("*.*")]
    for page in ("architecture.md", "internals.md"):
        for name in re.findall(r"`([\w/]+\.(?:py|cl|c|h))`", (ROOT / "docs" / page).read_text()):
            assert any(file.endswith(f"/{name}") for file in files), name
