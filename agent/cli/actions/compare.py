"""Compares two saved results, and fails on a regression."""

from pathlib import Path

from agent.cli.actions.saved_results import as_type, read_document, write_file
from agent.cli.views import output
from agent.cli.views.load_tests import print_comparison
from agent.errors import CommandError, UsageError
from agent.loadtest.bench.compare import Result, compare
from agent.loadtest.generator.results import BenchResult
from agent.schema.calibration import Calibration


def run(
    paths: tuple[Path, Path], max_regression: float, html: Path | None, *, as_json: bool
) -> None:
    before, after = map(_read, paths)
    comparison = compare(before, after, max_regression)
    if html:
        from agent.loadtest.bench import export

        write_file(html, export.comparison_as_html(comparison, before, after))
    if as_json:
        output.print_json(comparison)
    else:
        print_comparison(comparison)
    if worse := [each for each in comparison.changes if each.verdict == "regression"]:
        named = ", ".join(f"{each.figure} ({each.load})" for each in worse)
        raise CommandError(
            f"These figures are worse than the limit and their noise allow: {named}."
        )


def _read(path: Path) -> Result:
    document = read_document(path)
    if "sustained" in document:
        return as_type(path, document, Calibration)
    if "runs" in document:
        return as_type(path, document, BenchResult)
    raise UsageError(f"{path} is not the output of bench --json or calibrate --json.")
