"""Each page's Python blocks run, in order, in an empty folder; and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for index, block in enumerate(code(page)):
        exec(compile(block, f"{page.name}, block {index + 1}", "exec"), names)
    assert "twinrl" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_examples_exist(page):
    text = page.read_text()
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    linked = [page.parent / target for target in re.findall(r"\]\((?!http)([^)#]+)", prose)]
    named = [
        ROOT / path for path in re.findall(r"(?<![\w/])(?:examples|benchmarks|ci)/[\w/-]+\.(?:py|yaml)", text)
    ]
    assert [path for path in linked + named if not path.exists()] == []
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
