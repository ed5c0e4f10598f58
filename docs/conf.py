"""How Sphinx builds the manual into a site. `ci/docs` runs it."""

import importlib.metadata
import inspect
import re
from pathlib import Path

from sphinx import addnodes

project = "twinrl"
release = importlib.metadata.version("twinrl")

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinxcontrib.programoutput",
]
myst_enable_extensions = ["colon_fence"]
myst_heading_anchors = 3
smartquotes = False  # It would turn the two hyphens of a flag into a dash.

html_theme = "furo"
html_title = f"twinrl {release}"
html_show_copyright = False
html_copy_source = False

default_role = "code"  # Docstrings mark code with single backticks.
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_attr_annotations = False  # They would name private modules.
toc_object_entries_show_parents = "hide"

SURFACE = (Path(__file__).parents[1] / "tests" / "surface.txt").read_text()
PUBLIC_MODULES = {
    "twinrl.",
    "twinrl.offline.",
    "twinrl.testing.",
    "twinrl.losses.",
    "twinrl.exploration.",
    "twinrl.algorithms.",
}
PUBLIC_MEMBERS = set(re.findall(r"(\w+)\.(\w+)$", SURFACE, re.MULTILINE))


def skip_private_member(app, what, name, member, skip, options):
    """Leave out each member of a class that `tests/surface.txt` does not promise."""
    owner = app.env.current_document.autodoc_class
    if inspect.isclass(member) or (inspect.getdoc(member) or "").startswith("Alias for field"):
        return True  # An inner class has its own entry, and a named tuple describes its fields itself.
    if owner == "ActionDistribution":
        owner = "distribution"
    return skip or (owner, name) not in PUBLIC_MEMBERS


def hide_constructor(app, what, name, value, options, signature, returned):
    """Show a class's arguments only if users call it with them."""
    if what in ("class", "exception") and f"{name}(0: " not in SURFACE:
        return "", None
    return None


def hide_private_modules(app, doctree):
    """Show a class that users never import by its bare name, and not with the private module that holds it."""
    for prefix in list(doctree.findall(addnodes.desc_addname)):
        if prefix.astext() not in PUBLIC_MODULES:
            prefix.parent.remove(prefix)


def setup(app):
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("doctree-read", hide_private_modules)
    app.connect("autodoc-skip-member", skip_private_member)
