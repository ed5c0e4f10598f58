"""The manual is whole. `ci/docs` checks its links, as it builds the site."""

import importlib
import re

import pytest
import typer

from ci import surface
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
        "{eval-rst}",
    }


def test_the_readme_leads_to_every_guide_and_reference():
    readme = (ROOT / "README.md").read_text()
    pages = [name(page) for page in PAGES if page.parent.name in ("guides", "reference")]
    assert pages
    assert [page for page in pages if f"(docs/{page})" not in readme] == []


@pytest.mark.parametrize(
    "module", ["twinrl", "twinrl.offline", "twinrl.testing", "twinrl.losses", "twinrl.exploration"]
)
def test_the_api_pages_have_every_public_name(module):
    text = (REFERENCE / "api.md").read_text() + (REFERENCE / "ops.md").read_text()
    names = importlib.import_module(module).__all__
    assert [each for each in names if not re.search(rf"\b{module}\.{each}\b|`{each}`", text)] == []


def test_the_api_pages_have_every_class_that_users_are_handed():
    text = (REFERENCE / "api.md").read_text()
    classes = (*surface.RETURNED, *surface.GIVEN)
    assert [
        cls for cls in classes if not re.search(rf"autoclass:: \S+\.{cls.__name__}$", text, re.MULTILINE)
    ] == []


def commands(path, command):
    if not hasattr(command, "commands"):
        yield path, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{path} {word}", inner)


def test_every_command_has_its_help_in_the_reference():
    text = (REFERENCE / "cli.md").read_text()
    for path, command in commands("twinrl", typer.main.get_command(app)):
        assert f"{path} --help" in text
        assert [each.name for each in command.params if not each.help] == [], path
