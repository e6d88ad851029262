"""Recent times include the waits that an engine's own timers leave out."""

import pytest

from agent.analysis.capacity.samples import service_time
from agent.analysis.traffic.meter import TrafficMeter
from agent.reading.batch import Batch
from agent.reading.inputs import Scraped
from tests.support.engines import VLLM_METRICS, serving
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
            "0.02.000.000 W srv          stop: cancel task, id_task = 4",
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
        reader.state.apply(Scraped(scrape := VLLM_METRICS.read(vllm_page(*totals))))
        meter.observe(scrape, now)
        interval = meter.take(now)
    assert means(interval) == pytest.approx((0.02 + delay, 1 + delay, 1))
    assert reader.state.status().latency.ttft.mean == 0.02
