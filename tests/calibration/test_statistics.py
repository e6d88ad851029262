import pytest
from msgspec.structs import replace

from agent.calibration.fingerprint import fingerprint
from agent.calibration.plan import Options, Plan, size_workload
from agent.calibration.prompts import Prompts
from agent.calibration.request import Reply
from agent.calibration.statistics import missed_limit, summarise
from agent.core.calibration import Workload
from agent.core.errors import UsageError
from agent.core.status import Gpu
from agent.engines.dialect import Description

# Nine tokens in three chunks.
QUICK = Reply(sent=0, ended=1, outputs=[0.2, 0.6, 1.0], prompt_tokens=20, output_tokens=9)
SLOW = Reply(sent=0, ended=2, outputs=[1.2, 2.0], prompt_tokens=20, output_tokens=9)
FAILED = Reply(sent=1, ended=2, outputs=[1.1], error="cut_short")
ENGINE = Description(backend="vllm", model="a", version="1", context_tokens=4096)


def test_the_figures_of_a_level():
    run = summarise([QUICK, SLOW, FAILED], 2, cpu=0.1, options=Options(slo_ttft=1))
    assert (run.succeeded, run.failed, run.errors) == (2, 1, {"cut_short": 1})
    assert (run.output_tokens_per_second, run.prompt_tokens_per_second) == (9, 20)
    assert (run.requests_per_second, run.goodput, run.client_bound) == (1, 0.5, False)
    assert (run.ttft.mean, run.tpot.mean, run.itl.count) == (0.7, 0.1, 3)


def test_a_count_that_the_engine_does_not_give_is_unknown():
    run = summarise([replace(QUICK, prompt_tokens=None)], 1, cpu=0.95, options=Options())
    assert (run.prompt_tokens_per_second, run.client_bound) == (None, True)


def test_one_request_in_twenty_may_miss_a_limit_but_none_may_fail():
    limits = Options(slo_ttft=1)
    assert missed_limit([QUICK] * 19 + [SLOW], limits) is None
    assert missed_limit([QUICK] * 18 + [SLOW] * 2, limits) == "ttft"
    assert missed_limit([QUICK], Options(slo_tpot=0.05)) == "tpot"
    assert missed_limit([QUICK] * 99 + [FAILED], Options()) == "errors"


def test_the_workload_shrinks_only_to_fit():
    small = replace(ENGINE, context_tokens=256, input_tokens=200)
    assert size_workload(ENGINE, Options()) == Workload(256, 64)
    assert size_workload(small, Options()) == Workload(170, 51)
    with pytest.raises(UsageError, match="--input-tokens"):
        size_workload(small, Options(input_tokens=201))


def test_a_seed_repeats_the_words_and_never_the_start():
    first, second = (Prompts(7).make(20).split() for _ in range(2))
    assert first[1:] == second[1:]
    assert first[0] != second[0]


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
        return fingerprint(
            Plan(url, None, engine, Options(**options)), model, settings or {}, devices
        )

    assert of() == of(url="http://b", gpus=("B", "A"), seed=3) == of(replace(ENGINE, kv_tokens=9))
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
