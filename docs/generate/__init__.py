"""The reference pages that are generated from the code.

To add a page, write a module whose `render` returns its text, and add a row to `PAGES`.
"""

from collections.abc import Callable
from pathlib import Path

from docs.generate import rules

REFERENCE = Path(__file__).parent.parent / "reference"

PAGES: dict[str, Callable[[], str]] = {
    "rules.md": rules.render,
}
