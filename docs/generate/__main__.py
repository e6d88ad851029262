"""Write the generated pages. Run it with `make docs`."""

from docs.generate import PAGES, REFERENCE

for name, render in PAGES.items():
    (REFERENCE / name).write_text(render(), encoding="utf-8")
