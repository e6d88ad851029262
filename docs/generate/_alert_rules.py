"""Prometheus's alert rules as a PrometheusRule, since Kustomize cannot include a file in one."""

import textwrap
from pathlib import Path

_DEPLOY = Path(__file__).parents[2] / "deploy"
TARGET = _DEPLOY / "kubernetes/monitoring/alert-rules.yaml"
_HEAD = """\
# `make docs` generates this file from deploy/prometheus/rules.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: enginewatch
spec:
"""


def render() -> str:
    rules = (_DEPLOY / "prometheus/rules.yml").read_text(encoding="utf-8")
    return _HEAD + textwrap.indent(rules, "  ")
