"""The beginning of a healthy log of each engine, to put faults and prompts into."""

import functools

import pytest

from agent.engines.catalog import ENGINES
from agent.engines.prometheus import Metrics
from agent.reading.batch import Batch
from tests.support.logs import golden_lines, new_reader

HEALTHY = {
    "tgi": "v3.3-text-healthy",
    "vllm": "healthy",
    "sglang": "json-requests",
    "rtp-llm": "console-healthy",
    "mlc-llm": "server-healthy",
    "llamacpp": "healthy",
    "ollama": "healthy",
    "ooba": "wrapped-healthy",
    "a1111": "api-healthy",
}
each_engine = pytest.mark.parametrize("backend", HEALTHY)


def loading(backend):
    """Up to the line at which it begins to load its weights."""
    return list(_cuts(backend)[0])


def serving(backend):
    """Up to the line at which it is ready with those weights."""
    return list(_cuts(backend)[1])


@functools.cache
def _cuts(backend):
    lines, reader, cuts = golden_lines(f"{backend}/{HEALTHY[backend]}"), new_reader(), []
    for number, line in enumerate(lines, 1):
        reader.feed(Batch([line]))
        status = reader.state.status()
        if status.phase == "ready" if cuts else status.startup.stage == "weights":
            cuts.append(lines[:number])
        if len(cuts) == 2:
            return cuts
    raise AssertionError(f"{backend}'s log is not that of a healthy start")


def traceback(exception, *frames, source="step()"):
    """Each frame is "file.py function", outermost first."""
    lines = ["Traceback (most recent call last):"]
    for path, function in map(str.split, frames or ["/opt/env/engine/main.py <module>"]):
        lines += [f'  File "{path}", line 57, in {function}', f"    {source}"]
    return [*lines, *exception.split("\n")]


VLLM_METRICS = Metrics(ENGINES["vllm"].metrics)
