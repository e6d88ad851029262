"""The reference page of the built-in rules."""

import re
from collections.abc import Iterator, Mapping

from agent.engines.catalog import ENGINES
from agent.rulebook import Rulebook, engine_file, exception_file, shared_file
from parsers.rules import EXCEPTION_FILES, PLACEHOLDER, SHARED_FILES, RuleFile

MAX_EXAMPLE = 110
INTRODUCTION = """\
# Built-in rules

<!-- Generated from the rule files by `make docs`. Edit the rules, not this page. -->

This page lists the failures and the slow set-ups that enginewatch recognises. Search it for the
id in `failure.rule`, or for words from your log. Where a hint has a name in angle brackets,
enginewatch fills in the value from the log. Hints in the shared sections name the engine's own
flags when they are shown for that engine. You can also
[write your own rules](../guides/own-rules.md).
"""
TITLES = {
    "memory": "Out of memory",
    "installation": "Installation",
    "compilers": "Kernel compilers",
    "devices": "GPUs and other accelerators",
    "distributed": "Several GPUs or nodes",
    "models": "Model files and downloads",
    "host": "Ports, disks and permissions",
    "endings": "Signals and exits",
    "advice": "Slow set-ups of any engine",
    "packages": "Packages that do not fit one another",
    "checkpoints": "Checkpoints that do not fit the model",
    "kernels": "Kernels",
    "serving": "Requests and connections that end an engine",
    "ggml": "Engines that are built on llama.cpp",
}


def render() -> str:
    """Return the page, with a section for each rule file that has rules to show."""
    general = Rulebook()("generic").remedies
    files = {name: shared_file(name) for name in (*SHARED_FILES, "ggml")}
    files |= {name: exception_file(name) for name in EXCEPTION_FILES if name in TITLES}
    sections = [_section(TITLES[name], file, general) for name, file in files.items()]
    sections += [
        _section(backend.title, engine_file(name), Rulebook()(name).remedies)
        for name, backend in ENGINES.items()
    ]
    return "\n".join([INTRODUCTION, *filter(None, sections)])


def _section(title: str, file: RuleFile, remedies: Mapping[str, str]) -> str:
    files = (file, *map(exception_file, file.exceptions))
    rows = "".join(f"| {' | '.join(row)} |\n" for each in files for row in _rows(each, remedies))
    header = "| Rule | Kind | Example | What to try |\n|---|---|---|---|"
    return rows and f"## {title}\n\n{header}\n{rows}"


def _rows(file: RuleFile, remedies: Mapping[str, str]) -> Iterator[tuple[str, ...]]:
    def filled(template: str) -> str:
        text = PLACEHOLDER.sub(lambda name: remedies.get(name[1], f"<{name[1]}>"), template)
        return re.sub(r"[<>|*\\]", r"\\\g<0>", " ".join(text.split()))

    for fault in file.fault:
        if fault.severity not in ("ignore", "stop"):
            yield f"`{fault.id}`", fault.kind, _example(fault.samples[0]), filled(fault.hint)
    for advice in file.advice:
        yield f"`{advice.id}`", "advice", _example(advice.samples[0]), filled(advice.text)


def _example(sample: str) -> str:
    text = sample if len(sample) <= MAX_EXAMPLE else sample[:MAX_EXAMPLE] + "…"
    return "`" + text.replace("`", "'").replace("|", "\\|") + "`"
