"""The fast paths must give just what feeding each line does."""

import json
import random
import re

import msgspec
import pytest

from agent.core.incidents import IncidentHistory
from agent.core.lookahead import LINES_KEPT
from agent.core.reader import Batch, Reader
from agent.rulebook import engine_file
from benchmarks import logs
from parsers.formats.envelopes import Envelopes
from parsers.registry import BACKENDS, detect
from tests.support.engines import HEALTHY, loading, serving, traceback
from tests.support.logs import GOLDEN, document, each_golden_log, lines_of, new_reader

STAMP = "2026-01-01T00:00:00.000104729Z"
NOISE = ["", "0", "1", "-", "s", "e9", '"', "\\", "NaN", "}", " ", "\r", "|"]


def docker_pieces(line):
    whole = logs.in_docker(line[150:] or line)
    return [json.dumps({"log": line[:150], "stream": "stderr"})] * (len(line) > 150) + [whole]


def cri_pieces(line):
    return [f"{STAMP} stderr P {line[:150]}"] * (len(line) > 150) + [
        logs.in_cri(line[150:] or line)
    ]


ENVELOPES = {
    "bare": lambda line: [line],
    "docker": lambda line: [logs.in_docker(line)],
    "docker with a terminal": lambda line: [logs.in_docker(f"\x1b[32m{line}\x1b[0m\r")],
    "cri": lambda line: [logs.in_cri(line)],
    "compose": lambda line: [f"engine-1  | {line}"],
    "kubectl": lambda line: [f"[pod/chat-0/engine] {STAMP} {line}"],
    "journalctl": lambda line: [f"Dec 25 07:15:00 gpu-1 engine[812]: {line}"],
    "docker in pieces": docker_pieces,
    "cri in pieces": cri_pieces,
    "journal JSON": lambda line: [json.dumps({"MESSAGE": line, "__CURSOR": "s=1"})],
}
WHOLE_LINES = list(ENVELOPES)[:7]


def ollama_lines(count, chance):
    for _ in range(count):
        route = chance.choice(
            ['POST     "/api/chat"', 'POST     "/v1/completions"', 'GET      "/"']
        )
        took = f"{chance.uniform(1, 59):.6f}{chance.choice(['s', 'ms', 'µs'])}"
        yield f"[GIN] 2026/12/25 - 05:45:46 | 200 | {took:>13} |       127.0.0.1 | {route}", True


def sglang_with_replicas(count, chance):
    for line, is_finished in logs.sglang_lines(count, chance):
        if chance.random() < 0.9:
            yield line.replace(" TP0]", f" DP{chance.randrange(3)} TP0]"), is_finished


TRAFFIC = [
    ("tgi", logs.tgi_lines),
    ("vllm", logs.vllm_lines),
    ("sglang", logs.sglang_lines),
    ("sglang", sglang_with_replicas),
    ("llamacpp", logs.llamacpp_lines),
    ("ollama", ollama_lines),
]


def comparable(value):
    """Sums differ in their last digits, and the lifecycle's count of lines is only for ages."""
    if isinstance(value, float):
        return float(f"{value:.10g}")
    if isinstance(value, list):
        return [comparable(each) for each in value]
    if not isinstance(value, dict):
        return value
    if lifecycle := value.get("lifecycle"):
        now = lifecycle.pop("lines", 0)
        for fault in filter(None, map(lifecycle.get, ("fault", "suspect"))):
            fault["seen"] = now - fault.get("seen", 0)
    return {key: comparable(each) for key, each in value.items()}


def read(lines, sizes, *, is_fast):
    """Where progress showed, the state at every tenth split and at the end, and the lines fed."""
    reader = new_reader(history=(history := IncidentHistory()))
    feed_line, fed, seen, start = reader._feed_line, [], [], 0
    reader._feed_line = lambda line: fed.append(line) or feed_line(line)
    if not is_fast:
        reader._skim = lambda _: None
    for number, size in enumerate(sizes):
        reader.feed(Batch(lines[start : (start := start + size)]))
        seen.append(reader.state.progress > 0)
        reader.state.progress = 0
        if number % 10 == 9 or start >= len(lines):
            whole = [reader.state, reader.save_parsers(), history.incidents()]
            seen.append(comparable(msgspec.to_builtins(whole, order="deterministic")))
        if start >= len(lines):
            break
    return seen, len(fed)


def skimmed_share(lines, envelope, chance, longest):
    wrapped = [piece for line in lines for piece in ENVELOPES[envelope](line)]
    sizes = [chance.randint(1, longest) for _ in wrapped]
    fast, fed = read(wrapped, sizes, is_fast=True)
    assert fast == read(wrapped, sizes, is_fast=False)[0]
    return 1 - fed / len(wrapped)


@each_golden_log
def test_a_golden_log_gives_the_same_at_any_split(log):
    chance, lines = random.Random(log.name), lines_of(log.read_bytes())
    skimmed_share(lines, "bare", chance, 3)
    skimmed_share(lines, chance.choice(WHOLE_LINES), chance, 500)


@pytest.mark.slow
@each_golden_log
def test_a_golden_log_gives_the_same_in_every_envelope(log):
    chance, lines = random.Random(log.name), lines_of(log.read_bytes())
    for envelope in ENVELOPES:
        skimmed_share(lines, envelope, chance, chance.choice((1, 10, 500)))


@pytest.mark.parametrize("envelope", ENVELOPES)
@pytest.mark.parametrize(("backend", "traffic"), TRAFFIC)
def test_traffic_with_damaged_lines_gives_the_same_and_is_mostly_skimmed(
    backend, traffic, envelope
):
    chance = random.Random(envelope)
    lines = [line for line, _ in traffic(500, chance)]
    for index in chance.sample(range(len(lines)), 25):
        line, cut = lines[index], chance.randint(0, len(lines[index]))
        lines[index] = line[:cut] + chance.choice(NOISE) + line[cut + chance.randint(0, 2) :]
    share = skimmed_share([*serving(backend), *lines], envelope, chance, 300)
    assert share > 0.1 or envelope not in WHOLE_LINES


def test_a_user_s_rule_still_sees_routine_lines(tmp_path):
    rule = {"id": "format", "match": "Chat format: Hermes", "text": "It uses Hermes."}
    rules = msgspec.convert({"advice": [rule]}, type(engine_file("llamacpp")))
    reader = new_reader(rules=[rules])
    reader.feed(Batch(serving("llamacpp")))
    reader.feed(Batch([line for line, _ in logs.llamacpp_lines(50, random.Random(0))]))
    assert "It uses Hermes." in document(reader)["advice"]


def test_every_signature_has_its_parser_s_opening():
    found = set()
    for log in GOLDEN:
        envelopes = Envelopes()
        for raw in lines_of(log.read_bytes()):
            line = envelopes.unwrap(raw) if not raw.startswith("{") else raw
            if line and (name := detect(line)):
                found.add(name)
                assert re.match(BACKENDS[name].parser.opening, line), line
    assert found == BACKENDS.keys() - {"generic"}


def after_chatter(lines, envelope="bare", then=0):
    """The status of a log with a long run of another program's lines, and how many were fed."""
    chatter = [line for line, _ in logs.unknown_lines(4 * LINES_KEPT, random.Random(0))]
    lines = [
        piece for line in chatter + lines + chatter[:then] for piece in ENVELOPES[envelope](line)
    ]
    reader, fed = new_reader(history=IncidentHistory()), []
    reader._feed_line = lambda line: fed.append(line) or Reader._feed_line(reader, line)
    for start in range(0, len(lines), 100):
        reader.feed(Batch(lines[start : start + 100], more=True))
    reader.feed(Batch())
    status = document(reader)
    assert status["lines"] == {"read": len(lines), "unreadable": 0, "oversized": 0, "gaps": 0}
    return status, len(fed)


@pytest.mark.parametrize("envelope", ["bare", "docker", "journal JSON"])
def test_a_long_unknown_log_is_read_only_at_its_end(envelope):
    status, fed = after_chatter([], envelope)
    assert (status["backend"], status["failure"], fed) == (None, None, LINES_KEPT)


@pytest.mark.parametrize("backend", HEALTHY)
def test_an_engine_is_found_in_the_middle_of_an_unknown_log(backend):
    status, _ = after_chatter(loading(backend), "cri", then=2 * LINES_KEPT)
    assert status["backend"] == backend


def test_a_crash_is_found_after_a_long_unknown_log():
    crash = traceback("MemoryError", "/srv/shop/main.py <module>")
    status, _ = after_chatter(crash)
    assert (status["backend"], status["failure"]["line"]) == (
        "generic",
        4 * LINES_KEPT + len(crash),
    )
    dump = ["\t/src/shop/main.go:12 +0x1c5"] * 3 * LINES_KEPT
    assert after_chatter(["panic: runtime error: index out of range", *dump])[0]["failure"]


def test_an_engine_that_died_before_its_banner_is_found_before_a_long_unknown_log():
    crash = traceback("ImportError: libcudart.so.12", "/env/site-packages/vllm/config.py <module>")
    status, _ = after_chatter(crash, then=2 * LINES_KEPT)
    assert (status["backend"], status["phase"]) == ("vllm", "failed")


def test_long_lines_of_an_unknown_log_are_not_held_back():
    reader = new_reader()
    reader.feed(Batch(["x" * 100_000], more=True))
    assert reader.state.lines.read == 1
