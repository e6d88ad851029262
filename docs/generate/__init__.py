"""The reference pages that are generated from the code.

Each module here has a function `render`, which returns the text of the page of the same name.
"""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path

REFERENCE = Path(__file__).parent.parent / "reference"

PAGES: dict[str, Callable[[], str]] = {
    f"{module.name}.md": importlib.import_module(f"{__name__}.{module.name}").render
    for module in pkgutil.iter_modules(__path__)
    if not module.name.startswith("_")
}
