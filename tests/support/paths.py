"""Folders of the checkout that tests read."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DOCS = CHECKOUT / "docs"
FIXTURES = CHECKOUT / "tests" / "fixtures"
