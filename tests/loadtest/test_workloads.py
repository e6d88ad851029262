import itertools
import json
import random
import statistics

import pytest

from agent.engines.dialect import Description
from agent.engines.generation import user_says
from agent.errors import UsageError
from agent.loadtest.bench.plan import BenchOptions, RequestPlan
from agent.loadtest.generator.results import Level
from agent.loadtest.workloads.chat import Chat
from agent.loadtest.workloads.datasets import read_dataset
from agent.loadtest.workloads.prompts import Prompts, PromptSizer
from agent.loadtest.workloads.samples import Sample, shuffled

QUESTION, ANSWER = "How far is it to the next town?", "About nine miles by the river road."


def text(prompts, sample, number=0):
    return prompts.messages(sample, number)[0]["content"]


def phases(level, context=None, **options):
    engine = Description(backend="vllm", context_tokens=context)
    return RequestPlan(BenchOptions(levels=[], **options), engine).phases(level)


def test_a_seed_repeats_the_words_and_never_the_start():
    first, second = (
        text(Prompts(7, PromptSizer()), Sample(input_tokens=30)).split() for _ in range(2)
    )
    assert (first[1:] == second[1:], first[0] == second[0]) == (True, False)


def test_equal_blocks_are_equal_text_within_one_run_only():
    def sample(*ids):
        return Sample(input_tokens=250, blocks=tuple((each, 100) for each in ids))

    def common_words(one, other):
        return next(
            n for n, (a, b) in enumerate(zip(one.split(), other.split(), strict=True)) if a != b
        )

    run, next_run = Prompts(0, PromptSizer()), Prompts(0, PromptSizer())
    first = text(run, sample(1, 2))
    assert 200 <= common_words(first, text(run, sample(1, 2), 1)) < 205
    assert 100 <= common_words(first, text(run, sample(1, 3), 2)) < 105
    assert common_words(first, text(run, sample(2, 2))) == 0
    assert common_words(first, text(next_run, sample(1, 2))) == 0
    assert len(first.split()) == pytest.approx(250, abs=5)


def test_given_prompts_share_a_nonce_only_in_a_group():
    prompts = Prompts(0, PromptSizer())
    alone, grouped = (Sample(messages=[user_says("hi")], group=each) for each in (None, "g"))
    assert text(prompts, alone) != text(prompts, alone)
    assert text(prompts, grouped) == text(prompts, grouped, 1) != "hi"
    assert text(Prompts(0, PromptSizer(), nonces=False), alone) == "hi"


@pytest.mark.parametrize(("overhead", "per_word"), [(2, 1), (35, 1), (10, 5), (120, 1.3)])
def test_the_sizer_learns_any_tokenizer_from_replies(overhead, per_word):
    sizer = PromptSizer()
    for _ in range(3):
        words = sizer.words_for(500)
        sizer.learn(words, tokens := round(overhead + per_word * words))
    assert tokens == pytest.approx(500, abs=6)


def test_groups_are_shuffled_whole_and_new_when_they_repeat():
    dataset = [Sample(group=group, output_tokens=step) for group in "abcd" for step in (1, 2)]
    firsts = {next(shuffled(dataset, random.Random(seed))).group for seed in range(20)}
    drawn = list(itertools.islice(shuffled(dataset, random.Random(0)), 16))
    assert len(firsts) == 4
    assert [each.output_tokens for each in drawn] == [1, 2] * 8
    assert len({each.group for each in drawn}) == 8


@pytest.mark.parametrize("warmup", [0, 1, 7, None])
@pytest.mark.parametrize("level", [Level(concurrency=4), Level(rate=5.0)])
def test_warm_up_comes_on_top_of_the_measured_requests(level, warmup):
    first, second = phases(level, requests=10, warmup=warmup, prefix_groups=2)
    jobs = [*first.jobs, *second.jobs]
    count = 8 if warmup is None else warmup
    assert [job.measured for job in jobs] == [False] * count + [True] * 10
    assert [bool(job.sample.blocks) for job in jobs] == [job.measured for job in jobs]


def test_warm_up_passes_through_each_batch_size():
    first, _ = phases(Level(concurrency=4), output_tokens=8)
    assert ([job.sample.output_tokens for job in first.jobs], first.concurrency) == (
        [2, 4, 6, 8],
        4,
    )


def test_arrivals_are_poisson():
    times = [job.at for job in phases(Level(rate=50.0), requests=4000, warmup=0)[1].jobs]
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert (statistics.mean(gaps), statistics.stdev(gaps)) == pytest.approx((0.02, 0.02), rel=0.08)


def test_drawn_lengths_stay_positive_and_inside_the_context():
    spread = {"input_tokens": 50, "input_stddev": 80, "output_tokens": 5, "output_stddev": 9}
    jobs = phases(Level(concurrency=1), context=100, requests=300, warmup=0, **spread)[1].jobs
    lengths = [(job.sample.input_tokens, job.sample.output_tokens) for job in jobs]
    assert (min(map(min, lengths)), max(map(sum, lengths))) == (1, 100)


def test_a_chat_grows_drops_what_does_not_fit_and_starts_again():
    chat, seen = Chat(turns=4, context_tokens=100), []
    for _ in range(5):
        messages = chat.with_history([user_says("q")], needs_tokens=30)
        seen.append(len(messages))
        chat.add([user_says("q")], "a", total_tokens=30 * (len(messages) // 2 + 1))
    assert seen == [1, 3, 5, 5, 1]


@pytest.mark.parametrize(
    ("record", "prompts", "output_tokens"),
    [
        ({"conversations": [{"from": "gpt", "value": "Hello"}, {"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]}, [QUESTION], 9),
        ({"conversation": [user_says(QUESTION), {"role": "assistant", "content": ANSWER}]}, [QUESTION], 9),
        ({"Prompt": QUESTION, "max_tokens": "12"}, [QUESTION], 12),
        ({"messages": [user_says(QUESTION)]}, [QUESTION], None),
        ({"prompt": [user_says(QUESTION)], "schema": '{"type": "object"}', "completion": ANSWER}, [QUESTION], 9),
        ({"input": "A text.", "qa_pairs": repr([{"Q": "Who?", "A": ANSWER}, {"Q": "Why?", "A": ""}])}, ["A text.\nWho?", "A text.\nWhy?"], 9),
        ({"Who?": [{"thought": "t", "action": "a", "observation": "o"}] * 2}, ["Who?", "Who?\nThought: t\nAction: a\nObservation: o"], 6),
    ],
)  # fmt: skip
@pytest.mark.parametrize("as_array", [False, True])
def test_each_kind_of_dataset(tmp_path, record, prompts, output_tokens, as_array):
    path = tmp_path / "prompts"
    path.write_text(json.dumps([record], indent=1) if as_array else json.dumps(record))
    samples = read_dataset(path, 10, random.Random(0))
    assert [each.messages[0]["content"] for each in samples] == prompts
    assert (samples[0].output_tokens, bool(samples[0].schema)) == (
        output_tokens,
        "schema" in record,
    )


def test_plain_text_is_cut_to_length(tmp_path):
    (path := tmp_path / "poems.txt").write_text(f"{QUESTION}\n\n{ANSWER}\n")
    sample = read_dataset(path, 50, random.Random(0))[0]
    assert len(text(Prompts(0, PromptSizer(), nonces=False), sample)) == 200


@pytest.mark.parametrize(
    "bad", ['{"text": "s3cr3t"}', '{"prompt": "s3cr3t"', "7", '{"input": "", "qa_pairs": "exit()"}']
)
def test_a_bad_record_is_named_by_its_line_and_not_quoted(tmp_path, bad):
    (path := tmp_path / "prompts.jsonl").write_text(f'{{"prompt": "fine"}}\n\n{bad}\n')
    with pytest.raises(UsageError, match=r"prompts\.jsonl, line 3") as raised:
        read_dataset(path, 10, random.Random(0))
    assert "s3cr3t" not in str(raised.value)
