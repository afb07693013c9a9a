"""The manual's programs run and print what it shows, its links lead somewhere, and its reference is complete."""

import re
import shutil
from inspect import ismodule

import pytest

from tests.helpers import ROOT, library, need, python
from tests.targets import found
from tests.test_docstrings import BESIDE_ALL, MODULES, PUBLIC

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FOR_CONTRIBUTORS = [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/how-it-works/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, opening):
    return re.findall(rf"^```{opening}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def snippets(page):
    return blocks(page, "python")


def documented(page):
    """The names whose docstrings a page shows."""
    return re.findall(r"^::: (\S+)", page.read_text(), re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=name_of)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(snippets(page))
    for name in re.findall(r"^import (\w+)", code, re.MULTILINE):
        library(name)
    for name, source in blocks(page, r'c title="(.*?)"'):
        need("cc", shutil.which("cc"))
        (tmp_path / name).write_text(source)
    if "rnnx.explain" in code and "import torch" in code:
        need("cpu", "cpu" in found())
    exec(compile(code, name_of(page), "exec"), {"__name__": "page"})
    printed = capsys.readouterr().out
    for output in blocks(page, 'text title="Output"'):
        assert output in printed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_python_block_is_written_so_that_it_would_not_be_run(page):
    assert len(re.findall(r"```\s*py", page.read_text())) == len(snippets(page))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor.startswith("rnnx."):
            assert {anchor, anchor.rpartition(".")[0]} & set(documented(target)), anchor
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_in_the_reference():
    pages = list(ROOT.glob("docs/reference/*.md"))
    shown, text = {name for page in pages for name in documented(page)}, "".join(page.read_text() for page in pages)
    missing = [name for name in BESIDE_ALL if f"rnnx.{name}" not in shown]
    for module in map(library, set(MODULES) - shown):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            has_docstring = callable(getattr(module, name))  # modules and dtypes are only named
            if not (path in shown if has_docstring else path in text):
                missing.append(path)
    assert not missing, "Each needs a line `::: NAME` on a page in docs/reference."


@pytest.mark.exhaustive
def test_the_site_shows_every_public_method_and_loads_nothing_from_the_network(tmp_path):
    library("mkdocstrings")
    result = python("-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    html = "".join(page.read_text() for page in tmp_path.rglob("*.html"))
    assert not re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//[^"]*', html)
    assert "<math" in (tmp_path / "reference" / "recurrent.html").read_text()
    # A method that several classes share is shown for one of them, and a tensor's functions are shown as functions.
    shown = {name.rpartition(".")[2] for name in re.findall(r'id="(rnnx\.[\w.]+)"', html)}
    assert not [name for name, value in PUBLIC.items() if not ismodule(value) and name.split(".")[-1] not in shown]


def test_the_architecture_shows_what_rnnx_debug_prints():
    page = ROOT / "docs" / "how-it-works" / "architecture.md"
    need("cpu", "cpu" in found())
    printed = python("-c", snippets(page)[0], RNNX_DEBUG="graph,plan,source", RNNX_BACKEND="cpu").stderr
    shown = blocks(page, "(text|c)")
    assert len(shown) >= 4
    unindented = re.sub(r"(?m)^ +", "", printed)
    for language, text in shown:
        assert text in (printed if language == "text" else unindented)


def test_the_files_that_the_contributors_pages_name_exist():
    files = [str(file) for top in ("rnnx", "backends", "kernels_cl", "tests") for file in (ROOT / top).rglob("*.*")]
    for page in FOR_CONTRIBUTORS:
        for name in re.findall(r"`([\w/]+\.(?:py|cl|c|h))`", page.read_text()):
            assert any(file.endswith(f"/{name}") for file in files), name
