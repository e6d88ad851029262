"""Checks the flags and variables in our hints, and our metric names, against an engine's source.

Run it with `make check-engines`. It downloads the newest vLLM and SGLang from PyPI, and reads their
wheels without installing them. `ARGS=vllm==0.6.3` checks the hints that an older version gets.
"""

import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from agent.engines.catalog import ENGINES
from agent.engines.prometheus import Metrics
from agent.rulebook import Rulebook
from parsers.rules import PLACEHOLDER

_CHECKED = ("vllm", "sglang")
# The files in which each engine declares its command line.
_OPTION_FILES = re.compile(r"/(?:arg_utils|cli_args|server_args|cli/serve|arg_groups/.*)\.py$")
_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*[a-z\d]")
_VARIABLE = re.compile(r"\b(?:VLLM|SGLANG|SGL)_[A-Z\d_]+")
# Hints also name flags of pip, Docker, Slurm and nvidia-smi.
_OTHER_PROGRAMS_FLAGS = frozenset(
    (
        "--help",
        "--shm-size",
        "--ipc",
        "--gpus",
        "--gpu-reset",
        "--no-build-isolation",
        "--ulimit",
        "--mem",
    )
)
# Only the versions that have what these rules name print the lines that they match.
_RULES_OF_SOME_VERSIONS = (
    "vllm.swap-space-too-large",
    "vllm.v1-unsupported-feature",
    "vllm.no-front-end",
    "vllm.flag-replaced",
    "vllm.no-uva",
    "vllm.hybrid-cache-disabled",
)
# Only older versions publish these, and they are read where the newer name is missing.
_OLDER_METRICS = frozenset(
    (
        "gpu_cache_usage_perc",
        "gpu_prefix_cache_hits_total",
        "time_per_output_token_seconds",
        "num_retractions_sum",
        "num_prefill_prealloc_queue_reqs",
    )
)


class Source:
    def __init__(self, wheel: Path) -> None:
        self.name, self.version = wheel.name.split("-")[:2]
        with zipfile.ZipFile(wheel) as archive:
            names = [name for name in archive.namelist() if name.endswith(".py")]
            files = {name: archive.read(name).decode(errors="replace") for name in names}
        self.text = "\n".join(files.values())
        trees = [ast.parse(text) for name, text in files.items() if _OPTION_FILES.search(name)]
        self.flags = {flag for tree in trees for flag in _declared_flags(tree)}


def _declared_flags(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign) and "no_cli=True" not in ast.unparse(node.annotation):
            yield "--" + ast.unparse(node.target).replace("_", "-")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("add_argument"):
            if "DeprecatedAction" not in ast.unparse(node):  # which refuses the flag
                yield from _FLAG.findall(" ".join(map(ast.unparse, node.args)))
        elif isinstance(node, ast.keyword) and node.arg in ("aliases", "cli_name"):
            yield from _FLAG.findall(ast.unparse(node.value))


def hints_of(backend: str, version: str) -> Iterator[tuple[str, str]]:
    """Each hint that this version can be given, with its rule's id."""
    rules = Rulebook()(backend)
    templates = [(rule.id, rule.hint) for rule in rules.faults]
    templates += [(rule.id, rule.hint) for rule in rules.fallbacks]
    templates += [(rule.id, rule.text) for rule in rules.own.advice]
    for name, template in (*templates, *rules.remedies.items()):
        hint = PLACEHOLDER.sub(lambda found: rules.remedies.get(found[1], ""), template)
        yield name, rules.worded_for(version, hint)


def unknown_options(source: Source) -> Iterator[str]:
    for rule, hint in hints_of(source.name, source.version):
        if rule in _RULES_OF_SOME_VERSIONS:
            continue
        for flag in set(_FLAG.findall(hint)) - _OTHER_PROGRAMS_FLAGS:
            if source.flags.isdisjoint((flag, flag.replace("--no-", "--"))):
                yield f"{rule} names the flag {flag}"
        for variable in _VARIABLE.findall(hint):
            if variable not in source.text:
                yield f"{rule} names the variable {variable}"


def unknown_metrics(source: Source) -> Iterator[str]:
    metrics = ENGINES[source.name].metrics
    assert metrics is not None
    for name in sorted(Metrics(metrics).names - _OLDER_METRICS):
        family = re.sub(r"_(?:total|sum|count|bucket)$", "", name)
        is_published = re.search(rf"{metrics.prefix}:{family}(?:_total)?\b", source.text)
        if not (is_published or name.startswith(metrics.unprefixed)):
            yield f"the metric {metrics.prefix}:{name} is read"


def main(requirements: list[str]) -> int:
    failed = False
    for requirement in requirements or _CHECKED:
        with tempfile.TemporaryDirectory() as folder:
            download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "-d", folder]
            subprocess.run([sys.executable, "-m", "pip", *download, requirement], check=True)
            source = Source(next(Path(folder).glob("*.whl")))
        # An older version publishes fewer metrics, and the figures that it lacks are unknown.
        problems = [*unknown_options(source), *(() if requirements else unknown_metrics(source))]
        for problem in dict.fromkeys(problems):
            print(f"{source.name} {source.version} lacks a name: {problem}.")
        if not problems:
            print(f"{source.name} {source.version} has every name that we use.")
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
