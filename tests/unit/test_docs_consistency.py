"""The generated key reference and the links of the documentation."""

import re

from helpers import REPOSITORY_ROOT

from plantcompress.recipe.reference import render_key_reference
from plantcompress.recipe.schema import get_spec_fields
from plantcompress.recipe.stage_table import STAGES

RELATIVE_LINK_PATTERN = r"\]\(([^):#]+)[)#]"


def test_key_reference_matches_the_schema():
    assert (REPOSITORY_ROOT / "docs/keys.md").read_text("utf-8") == render_key_reference() + "\n"


def test_key_reference_has_every_key_of_every_stage():
    documented_keys = set(re.findall(r"^\| `(\w+)`", render_key_reference(), re.MULTILINE))
    assert {key for entry in STAGES.values() for key in get_spec_fields(entry.spec)} <= documented_keys


def test_relative_links_point_to_existing_files():
    pages = [
        REPOSITORY_ROOT / "README.md",
        REPOSITORY_ROOT / "reports/README.md",
        *REPOSITORY_ROOT.glob("docs/*.md"),
    ]
    linked_paths = [
        page.parent / link
        for page in pages
        for link in re.findall(RELATIVE_LINK_PATTERN, page.read_text("utf-8"))
    ]
    assert linked_paths
    assert [path for path in linked_paths if not path.exists()] == []
