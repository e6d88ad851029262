import heapq

import pytest
from msgspec.structs import replace

from agent.engines.dialect import Description
from agent.errors import UsageError
from agent.loadtest.calibrate.fingerprint import fingerprint
from agent.loadtest.calibrate.plan import Options, Plan, size_workload
from agent.loadtest.calibrate.plausibility import implausible
from agent.loadtest.generator.load import ClientLoad
from agent.loadtest.generator.reply import Reply
from agent.loadtest.generator.statistics import distribution, missed_limit, summarise
from agent.loadtest.generator.steady import duration_at_full_load
from agent.schema.calibration import Workload
from agent.schema.capacity import Slo
from agent.schema.hardware import Gpu
from agent.schema.setup import EngineSetup
from parsers.events import EngineLimits

# Nine tokens in three chunks.
QUICK = Reply(sent=0, ended=1, outputs=[0.2, 0.6, 1.0], prompt_tokens=20, output_tokens=9)
SLOW = Reply(sent=0, ended=2, outputs=[1.2, 2.0], prompt_tokens=20, output_tokens=9)
FAILED = Reply(planned=1, sent=1, ended=2, outputs=[1.1], error="cut_short")
ENGINE = Description(backend="vllm", model="a", version="1", context_tokens=4096)


def test_the_figures_of_a_level():
    run = summarise([QUICK, SLOW, FAILED], 3, ClientLoad(0.1), Slo(ttft=1))
    assert (run.succeeded, run.failed, run.errors) == (2, 1, {"cut_short": 1})
    assert (run.output_tokens_per_second, run.prompt_tokens_per_second) == (9, 20)
    assert (run.requests_per_second, run.goodput, run.client_bound) == (1, 0.5, False)
    assert (run.ttft.mean, run.tpot.mean, run.itl.count) == (0.7, 0.1, 3)


def test_a_count_that_the_engine_does_not_give_is_unknown():
    run = summarise([replace(QUICK, prompt_tokens=None)], 1, ClientLoad(0.95), Slo())
    assert (run.prompt_tokens_per_second, run.client_bound) == (None, True)


def test_one_request_in_twenty_may_miss_a_limit_but_none_may_fail():
    limits = Slo(ttft=1)
    assert missed_limit([QUICK] * 19 + [SLOW], limits) is None
    assert missed_limit([QUICK] * 18 + [SLOW] * 2, limits) == "ttft"
    assert missed_limit([QUICK], Slo(tpot=0.05)) == "tpot"
    assert missed_limit([QUICK] * 99 + [FAILED], Slo()) == "errors"


def test_the_workload_shrinks_only_to_fit():
    small = replace(ENGINE, context_tokens=256, input_tokens=200)
    assert size_workload(ENGINE, Options()) == Workload(256, 64)
    assert size_workload(small, Options()) == Workload(170, 51)
    with pytest.raises(UsageError, match="--input-tokens"):
        size_workload(small, Options(input_tokens=201))


def test_a_late_send_counts_in_the_latency_and_marks_the_client():
    late = Reply(planned=0, sent=0.5, ended=1, outputs=[0.6, 1.0], output_tokens=2)
    run = summarise([late], None, ClientLoad(), Slo())
    assert (run.ttft.mean, run.e2e.mean, run.send_delay.mean) == (0.6, 1, 0.5)
    assert run.client_bound


def test_tokens_of_the_first_chunk_are_no_part_of_the_time_per_token():
    assert replace(QUICK, first_chunk_tokens=5).tpot == pytest.approx(0.2)
    assert replace(QUICK, outputs=[0.2]).tpot is None


def test_a_distribution_is_exact():
    spread = distribution([None, *range(1, 101)])
    assert (spread.min, spread.p25, spread.p50, spread.p99, spread.max) == (1, 25, 50, 99, 100)
    assert (spread.mean, round(spread.stddev, 2)) == (50.5, 28.87)


def closed_loop(clients, slots, lead_in, requests):
    """Requests of one second each on an engine with so many slots."""
    free_clients, free_slots, replies = [0.0] * clients, [0.0] * slots, []
    lengths = [(index + 1) / lead_in for index in range(lead_in)] + [1.0] * requests
    for index, length in enumerate(lengths):
        sent = heapq.heappop(free_clients)
        ended = max(sent, heapq.heappop(free_slots)) + length
        heapq.heappush(free_clients, ended)
        heapq.heappush(free_slots, ended)
        replies.append(Reply(planned=sent, sent=sent, ended=ended, measured=index >= lead_in))
    return replies


@pytest.mark.parametrize(
    ("clients", "slots", "lead_in", "requests"),
    [(4, 9, 0, 10), (8, 4, 0, 16), (8, 9, 8, 8), (16, 12, 16, 32), (32, 99, 32, 70), (1, 1, 0, 3)],
)
def test_ramp_and_drain_do_not_lower_the_rate(clients, slots, lead_in, requests):
    seconds = duration_at_full_load(closed_loop(clients, slots, lead_in, requests), clients)
    assert requests / seconds == pytest.approx(min(clients, slots), rel=0.03)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"asked_tokens": 20}, "cut short, to 45%"),
        ({"asked_tokens": 3}, "3.0 times"),
        ({"ended": 1e-4}, "faster than any hardware"),
        ({"cached_tokens": 16}, "cache"),
    ],
)
def test_implausible_results(changes, words):
    sound = replace(QUICK, asked_tokens=9, cached_tokens=1)
    assert implausible(summarise([sound], 1, ClientLoad(), Slo())) is None
    assert words in implausible(summarise([replace(sound, **changes)], 1, ClientLoad(), Slo()))


def test_the_fingerprint_follows_what_changes_speed_and_nothing_else():
    def of(
        engine=ENGINE,
        url="http://a",
        model="m",
        settings=None,
        gpus=("A", "B"),
        watts=300,
        **options,
    ):
        devices = [Gpu(uuid, power_limit=watts) for uuid in gpus]
        setup = EngineSetup(None, None, model, settings or {}, None, EngineLimits(), devices)
        return fingerprint(Plan(url, None, engine, Options(**options)), setup)

    assert of() == of(url="http://b", gpus=("B", "A"), seed=3) == of(replace(ENGINE, kv_tokens=9))
    assert of() == "b32976c938bd12f7"  # as release 0.1.0 stored it
    changed = [
        of(replace(ENGINE, version="2")),
        of(model="other"),
        of(settings={"dtype": "float16"}),
        of(gpus=("A", "C")),
        of(watts=250),
        of(input_tokens=9),
        of(slo_ttft=1),
    ]
    assert len({of(), *changed}) == len(changed) + 1
