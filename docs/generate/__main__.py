"""Write the generated pages, and the alert rules for Kubernetes. Run it with `make docs`."""

from docs.generate import PAGES, REFERENCE, _alert_rules

for name, render in PAGES.items():
    (REFERENCE / name).write_text(render(), encoding="utf-8")
_alert_rules.TARGET.write_text(_alert_rules.render(), encoding="utf-8")
