"""Brings the README, the other top-level pages and the examples into the site.

Pages link to files by their paths in the repository, so that the links also work where the Markdown is read as it is.
Here each such link is pointed at that file's page. A link to a file that has no page fails the strict build.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}
EXAMPLES = [path.relative_to(ROOT).as_posix() for kind in ("py", "c") for path in ROOT.glob(f"examples/**/*.{kind}")]
PAGE_OF = TOP_PAGES | {path: f"{path}.md" for path in EXAMPLES}
SOURCE_OF = {page: path for path, page in PAGE_OF.items()}


def _listing(path):
    code = (ROOT / path).read_text()
    return f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n````{Path(path).suffix[1:]}\n{code}````\n"


def on_files(files, config):
    for path, page in TOP_PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / path).read_text()))
    for path in EXAMPLES:
        files.append(File.generated(config, PAGE_OF[path], content=_listing(path), inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, page, **kwargs):
    here = page.file.src_uri
    source = SOURCE_OF.get(here, f"docs/{here}")
    if source in EXAMPLES:
        return markdown

    def in_the_site(link):
        path = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        return posixpath.relpath(PAGE_OF.get(path, path.removeprefix("docs/")), posixpath.dirname(here) or ".")

    return re.sub(r"(?<=\]\()(?!http)[\w./-]+(?=[#)])", in_the_site, markdown)
