"""The manual is whole. `ci/docs` checks its links, as it builds the site."""

import importlib
import re

import pytest
import typer

from ci import reference, surface
from tests.docs.pages import PAGES, ROOT, blocks, name
from twinrl.cli.main import app

REFERENCE = ROOT / "docs" / "reference"


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(r"\b(?:examples|benchmarks|ci|core|tests)/[\w/-]+\.(?:py|yaml|txt)", page.read_text())
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_block_says_what_it_is(page):
    """A block with another mark would escape being run."""
    assert {block.language for block in blocks(page.read_text())} <= {
        "python",
        "py",
        "sh",
        "yaml",
        "json",
        "c",
        "text",
    }


def test_the_readme_leads_to_every_guide_and_reference():
    readme = (ROOT / "README.md").read_text()
    pages = [name(page) for page in PAGES if page.parent.name in ("guides", "reference")]
    assert pages
    assert [page for page in pages if f"(docs/{page})" not in readme] == []


@pytest.mark.slow
def test_the_generated_pages_are_current():
    stale = [page.name for page, text in reference.pages().items() if page.read_text() != text]
    assert stale == [], "run: python -m ci.reference"


@pytest.mark.parametrize(
    "module",
    [
        "twinrl",
        *(
            f"twinrl.{each}"
            for each in ("algorithms", "exploration", "losses", "offline", "testing", "typing")
        ),
    ],
)
def test_the_api_pages_have_every_public_name(module):
    text = (REFERENCE / "api.md").read_text() + (REFERENCE / "ops.md").read_text()
    names = importlib.import_module(module).__all__
    assert [each for each in names if not re.search(rf"\b{module}\.{each}\b|`{each}`", text)] == []


def test_the_api_pages_have_every_class_that_users_are_handed():
    text = (REFERENCE / "api.md").read_text()
    classes = (*surface.RETURNED, *surface.GIVEN)
    assert [cls for cls in classes if f"### `{cls.__name__}`" not in text] == []


def test_every_command_and_flag_is_in_the_reference():
    text = (REFERENCE / "cli.md").read_text()
    for path, command in reference.commands("twinrl", typer.main.get_command(app)):
        section = text.partition(f"## {path}\n")[2].partition("\n## ")[0]
        flags = [each.opts[0] for each in command.params if each.param_type_name == "option"]
        assert [flag for flag in flags if f"`{flag}" not in section] == [], path
        assert [each.name for each in command.params if not each.help] == [], path
