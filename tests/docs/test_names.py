"""What the manual names exists."""

import re

import pytest

from adflow.settings import Settings
from tests.docs.pages import PAGES

pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def test_every_variable_is_a_setting(page):
    # A name that ends in `_` or `*` stands for a family of them.
    named = set(re.findall(r"ADFLOW_(?!TEST_)(\w*[A-Z])(?![\w*])", page.read_text()))
    assert named <= {name.upper() for name in Settings.model_fields}


def test_every_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
