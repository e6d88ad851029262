"""Recent times include the waits that an engine's own timers leave out."""

import pytest

from agent.core.capacity.samples import service_time
from agent.core.inputs import Scraped
from agent.core.reader import Batch
from agent.core.scraped import Scrape
from agent.core.traffic.meter import TrafficMeter
from agent.engines.vllm import METRICS
from parsers.events import Load
from tests.support.engines import serving
from tests.support.logs import new_reader

SELECT = "slot get_availabl: id  0 | task -1 | selected slot by LRU, t_last = -1"
UPDATE = "srv  get_availabl: prompt cache update took 250.00 ms"
LAUNCH = "slot launch_slot_: id  0 | task 5 | processing task, is_child = 0"
TIMING = "slot print_timing: id  0 | task 5 | "
TIMES = [
    "prompt eval time =     100.00 ms /     2 tokens (   50.00 ms per token)",
    "       eval time =     400.00 ms /     5 tokens (   80.00 ms per token)",
    "      total time =     500.00 ms /     7 tokens",
]
RELEASE = "slot      release: id  0 | task 5 | stop processing: n_tokens = 6, truncated = 0"
END = [f"2.00.700.000 I {TIMING}", *TIMES, f"2.00.700.000 I {RELEASE}"]
# A request's lines, and how long it waited before its timers began.
REQUESTS = {
    "for the prompt cache, and then for a batch": (
        [
            f"1.59.800.000 I {SELECT}",
            f"2.00.050.000 I {UPDATE}",
            f"2.00.050.000 I {LAUNCH}",
            *END,
        ],
        0.4,
    ),
    "in a build that prefixes its timings": (
        [
            f"1.59.900.000 I {SELECT.replace('get_availabl', '      select')}",
            f"2.00.050.000 I {LAUNCH}",
            *(f"2.00.700.000 I {TIMING}{line}" for line in TIMES),
            f"2.00.700.000 I {TIMING}  graph reallocs =          0    /     0",
            END[-1],
        ],
        0.3,
    ),
    "without timestamps": ([SELECT, UPDATE, LAUNCH, TIMING, *TIMES, RELEASE], 0.25),
    "without the choice of a slot": ([f"2.00.050.000 I {LAUNCH}", *END], 0.15),
    "without its launch": (END, 0),
    "after another that was cancelled": (
        [
            *(f"0.01.000.000 I {line.replace('task 5', 'task 4')}" for line in (SELECT, LAUNCH)),
            f"0.02.000.000 I {RELEASE.replace('task 5', 'task 4')}",
            f"2.00.200.000 I {LAUNCH}",
            *END,
        ],
        0,
    ),
}


def watching(backend):
    reader = new_reader()
    reader.feed(Batch(serving(backend)))
    return reader, TrafficMeter(reader.state)


def feed_in_batches(reader, lines, batch):
    for start in range(0, len(lines), batch):
        reader.feed(Batch(lines[start : start + batch]))


def means(interval):
    return interval.mean_latency("ttft"), interval.mean_latency("e2e"), service_time(interval)


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize("case", REQUESTS)
def test_llama_server_s_wait_in_a_slot_counts_in_recent_times_only(case, batch):
    (lines, wait), (reader, meter) = REQUESTS[case], watching("llamacpp")
    feed_in_batches(reader, lines, batch)
    meter.observe(None, 5)
    assert means(meter.take(0)) == pytest.approx((0.1 + wait, 0.5 + wait, 0.5))
    all_time = reader.state.status().latency
    assert (all_time.ttft.mean, all_time.e2e.mean) == (0.1, 0.5)


def in_slot(line, slot, time):
    other = f"id  {slot} | task {5 + slot}"
    return f"2.00.{time} I {line.replace('id  0 | task 5', other)}"


# The first request's prompt is read from 200 to 300 ms, and a token then takes 4 ms.
# The last 2 ms of another's wait count when that one ends.
@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize(
    ("launches", "tokens", "wait"),
    [
        pytest.param([], 2, 0, id="alone"),
        pytest.param(["200.100"], 2, 0, id="with it"),
        pytest.param(["300.000"], 2, 0.048, id="as its step ends"),
        pytest.param(["300.000", "300.100"], 2, 0.096, id="two as its step ends"),
        pytest.param(["300.000", "400.000"], 2, 0.048, id="one then and one later"),
        pytest.param(["300.000"], 8192, 0.0105, id="as the last of four steps ends"),
        pytest.param(["320.000"], 2, 0, id="while it generates"),
    ],
)
def test_a_request_that_came_during_a_prompt_s_step_waited_half_of_it(
    launches, tokens, wait, batch
):
    (reader, meter), others = watching("llamacpp"), enumerate(launches, 1)
    end = (line.replace("/     2 tokens", f"/ {tokens} tokens") for line in END)
    end = (line.replace("/     5 tokens", "/ 101 tokens") for line in end)
    lines = [
        in_slot(LAUNCH, 0, "200.000"),
        *(in_slot(LAUNCH, slot, time) for slot, time in others),
        *end,
    ]
    feed_in_batches(reader, lines, batch)
    meter.observe(None, 5)
    assert means(interval := meter.take(0)) == pytest.approx((0.1 + wait, 0.5 + wait, 0.5))
    assert interval.estimated == ({"ttft", "e2e"} if wait else set())


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize(
    ("before", "wait"),
    [
        pytest.param([in_slot(LAUNCH, 1, "100.000")], 0.05, id="another runs"),
        pytest.param([in_slot(LAUNCH, 1, "199.900")], 0, id="another begins with it"),
        pytest.param(
            [in_slot(LAUNCH, 1, "100.000"), in_slot(RELEASE, 1, "150.000")], 0, id="it has ended"
        ),
        pytest.param(
            [
                in_slot(LAUNCH, 1, "050.000"),
                in_slot(LAUNCH, 2, "100.000"),
                in_slot(RELEASE, 2, "150.000"),
            ],
            0.05,
            id="an earlier one still runs",
        ),
    ],
)
def test_a_request_that_came_while_others_generated_waited_half_a_token(before, wait, batch):
    (reader, meter), lines = watching("llamacpp"), [*before, in_slot(LAUNCH, 0, "200.000"), *END]
    feed_in_batches(reader, lines, batch)
    meter.observe(None, 5)
    assert means(meter.take(0)) == pytest.approx((0.1 + wait, 0.5 + wait, 0.5))


@pytest.mark.parametrize(
    ("round_trips", "delay"),
    [
        pytest.param([0.004, 0.002, 0.003], 0.002, id="the quickest"),
        pytest.param([0.002, *[0.3] * 20], 0.002, id="later ones waited for steps"),
        pytest.param([0.03] * 3, 0, id="a distant engine"),
        pytest.param([0.001, *[0.003] * 9], 0.003, id="a busier machine"),
    ],
)
def test_llama_server_s_web_server_takes_as_long_as_for_a_scrape(round_trips, delay):
    reader, meter = watching("llamacpp")
    for now, seconds in enumerate(round_trips):
        meter.observe(Scrape(round_trip=seconds), now)
    reader.feed(Batch(END))
    assert means(meter.take(0)) == pytest.approx((0.1 + delay, 0.5 + delay, 0.5))


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize(
    ("released", "samples", "wait"),
    [
        pytest.param("199.900", (1, 0), 0.25 + 0.05, id="a sample missed it"),
        pytest.param("199.900", (1, 1), 0.5, id="every sample had it"),
        pytest.param("199.900", (0, 0), 0, id="one quick client and no queue"),
        pytest.param("100.000", (1, 0), 0.25, id="its slot had been free"),
    ],
)
def test_a_queued_request_waited_half_a_step_before_it_was_listed(released, samples, wait, batch):
    reader, meter = watching("llamacpp")
    for count, waiting in enumerate(samples):
        reader.state.apply(Scraped(scrape := Scrape(Load(1, waiting))))
        meter.observe(scrape, count / 4)
    before = f"2.00.{released} I {RELEASE.replace('task 5', 'task 4')}"
    lines = [before, in_slot(LAUNCH, 0, "200.000"), *END]
    feed_in_batches(reader, lines, batch)
    meter.observe(None, 0.5)
    assert means(meter.take(0)) == pytest.approx((0.1 + wait, 0.5 + wait, 0.5), abs=1e-5)


def vllm_page(ended, answered, http_seconds):
    """Each request takes 20 ms to its first token and 1 s in all, on the engine's clock."""
    lines = [
        f'http_request_duration_seconds_count{{handler="/v1/completions",method="POST"}} {answered}',
        f'http_request_duration_seconds_sum{{handler="/v1/completions",method="POST"}} {http_seconds}',
        f'http_request_duration_seconds_count{{handler="/tokenize",method="POST"}} {ended}',
        f'http_request_duration_seconds_sum{{handler="/tokenize",method="POST"}} {ended}',
    ]
    for name, each in (("time_to_first_token", 0.02), ("e2e_request_latency", 1)):
        lines += (f'vllm:{name}_seconds_bucket{{le="{le}"}} {ended}' for le in (2, "+Inf"))
        lines.append(f"vllm:{name}_seconds_sum {each * ended}")
    return "\n".join(lines)


USUAL = (10, 10, 10.05)


@pytest.mark.parametrize(
    ("gains", "delay"),
    [
        pytest.param([USUAL], 0.005, id="the same requests"),
        pytest.param([(10, 11, 10.3)], 0, id="a cancelled request"),
        pytest.param([(10, 5, 10.05)], 0, id="two prompts in each request"),
        pytest.param([(10, 10, 0.1)], 0, id="streams timed to their headers"),
        pytest.param([(10, 10, 30)], 0, id="slow readers"),
        pytest.param([USUAL, (10, 9, 9), (10, 11, 11.1)], 0.005, id="an end during a scrape"),
        pytest.param([USUAL, USUAL, (10, 10, 10.4)], 0.005, id="one odd reading"),
        pytest.param([USUAL] * 9 + [(10, 10, 10.2)] * 5, 0.02, id="a busier web server"),
    ],
)
def test_vllm_s_time_in_its_web_server_counts_when_it_is_known(gains, delay):
    (reader, meter), totals = watching("vllm"), (0, 0, 0)
    for now, gain in enumerate([USUAL, *gains], 1):
        totals = [a + b for a, b in zip(totals, gain, strict=True)]
        reader.state.apply(Scraped(scrape := METRICS.read(vllm_page(*totals))))
        meter.observe(scrape, now)
        interval = meter.take(now)
    assert means(interval) == pytest.approx((0.02 + delay, 1 + delay, 1))
    assert reader.state.status().latency.ttft.mean == 0.02
