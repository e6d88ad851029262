"""From what the user asked `bench` for to the phases of each run."""

import itertools
import logging
import math
import random
import statistics
from pathlib import Path
from typing import Annotated

import msgspec

from agent.engines.dialect import Description
from agent.errors import UsageError
from agent.loadtest.calibrate.plan import InputTokens, Options, OutputTokens, Seed, size_workload
from agent.loadtest.generator import schedule
from agent.loadtest.generator.results import Level
from agent.loadtest.generator.schedule import Phase
from agent.loadtest.workloads import samples
from agent.loadtest.workloads.chat import estimate_tokens
from agent.loadtest.workloads.datasets import read_dataset
from agent.loadtest.workloads.samples import MAX_REQUESTS, MAX_TOKENS, Lengths, Sample
from agent.options import Option, not_negative, positive
from agent.schema.capacity import Slo

logger = logging.getLogger(__name__)

# Each open request takes a port, and Linux has about 28,000 for one destination.
MAX_CONCURRENCY = 20_000
_MIN_REQUESTS = 32
_ROUNDS = 4
_OPEN_LOOP_SECONDS = 20
_OPEN_LOOP_WARMUP = 8
_USUAL_REQUESTS = (
    f"a whole trace, or else {_ROUNDS} for each client or {_OPEN_LOOP_SECONDS} s of arrivals, "
    f"and at least {_MIN_REQUESTS}"
)
_USUAL_WARMUP = f"twice the concurrency, or {_OPEN_LOOP_WARMUP}"


class BenchOptions(msgspec.Struct, kw_only=True):
    levels: list[Level] = []
    requests: Annotated[
        int | None, Option("Requests to measure in each run.", "N", positive, _USUAL_REQUESTS)
    ] = None
    warmup: Annotated[
        int | None, Option("Requests to send first, unmeasured.", "N", not_negative, _USUAL_WARMUP)
    ] = None
    trace: Annotated[
        Path | None, Option("Replay an Azure, BurstGPT or Mooncake trace.", "FILE")
    ] = None
    dataset: Annotated[
        Path | None, Option("Take prompts from ShareGPT, JSON lines or text.", "FILE")
    ] = None
    input_tokens: InputTokens = None
    output_tokens: OutputTokens = None
    input_stddev: Annotated[
        float, Option("The standard deviation of --input-tokens.", "N", not_negative)
    ] = 0.0
    output_stddev: Annotated[
        float, Option("The standard deviation of --output-tokens.", "N", not_negative)
    ] = 0.0
    prefix_groups: Annotated[
        int, Option("Start each prompt with one of N shared prefixes.", "N", not_negative)
    ] = 0
    prefix_tokens: Annotated[
        int | None, Option("The length of a shared prefix.", "N", positive, "half the prompt")
    ] = None
    nonces: Annotated[
        bool,
        Option("Start a dataset's prompts with a random number, to defeat caches.", name="nonce"),
    ] = True
    seed: Seed = 0
    limits: Slo = msgspec.field(default_factory=Slo)
    processes: Annotated[
        int | None,
        Option("Processes that send the load.", "N", default="as needed", min=1, max=256),
    ] = None
    gpus: Annotated[
        int | None, Option("The engine's number of GPUs. Adds rates per GPU.", "N", positive)
    ] = None
    profile: Annotated[bool, Option("Run the engine's profiler around the measured part.")] = False
    min_goodput_ratio: Annotated[
        float | None,
        Option(
            "Fail if a smaller share of a run succeeds in the limits.", "R", not_negative, max=1
        ),
    ] = None

    def __post_init__(self) -> None:
        concurrency = max((level.concurrency or 0 for level in self.levels), default=0)
        sizes = (
            ("--concurrency", concurrency, MAX_CONCURRENCY),
            ("--requests", self.requests, MAX_REQUESTS),
            ("--warmup", self.warmup, MAX_REQUESTS),
            ("--input-tokens", self.input_tokens, MAX_TOKENS),
            ("--output-tokens", self.output_tokens, MAX_TOKENS),
            ("--input-stddev", self.input_stddev, MAX_TOKENS // 10),
            ("--output-stddev", self.output_stddev, MAX_TOKENS // 10),
        )
        for option, size, limit in sizes:
            if size and size > limit:
                raise UsageError(f"{option} is {size:,}, which is above the limit of {limit:,}.")


class RequestPlan:
    """All that a bench sends. Each run goes on in the workload where the last one stopped."""

    def __init__(self, options: BenchOptions, engine: Description) -> None:
        self._options = options
        self._rng = random.Random(options.seed)
        lengths = Options(
            model=engine.model,
            input_tokens=options.input_tokens,
            output_tokens=options.output_tokens,
        )
        usual = size_workload(engine, lengths)
        inputs: Lengths | None = Lengths(usual.input_tokens, options.input_stddev)
        outputs: Lengths | None = Lengths(usual.output_tokens, options.output_stddev)
        if options.trace:
            source = iter(self._read_trace(options.trace))
        elif options.dataset:
            dataset = read_dataset(options.dataset, usual.input_tokens, self._rng)
            source = samples.shuffled(self._that_fit(dataset, engine), self._rng)
        else:
            prefix = options.prefix_tokens or usual.input_tokens // 2
            if options.prefix_groups and prefix >= usual.input_tokens:
                raise UsageError("--prefix-tokens is part of --input-tokens, so it must be lower.")
            source = samples.synthetic(self._rng, options.prefix_groups, prefix)
        if options.trace or options.dataset:
            inputs = inputs if options.input_tokens else None
            outputs = outputs if options.output_tokens else None
        self._samples = samples.sized(
            source, self._rng, inputs, outputs, usual.output_tokens, engine.context_tokens
        )
        self._trace = list(self._samples) if options.trace else []
        self._usual = Sample(input_tokens=usual.input_tokens, output_tokens=usual.output_tokens)

    def phases(self, level: Level) -> tuple[Phase, Phase]:
        """The pass through the batch sizes, and the phase that is measured."""
        options = self._options
        at_once = level.concurrency or _OPEN_LOOP_WARMUP
        usual = 2 * level.concurrency if level.concurrency else _OPEN_LOOP_WARMUP
        warmup = usual if options.warmup is None else options.warmup
        # A profile, a trace or a burst must start from an idle engine.
        leads_in = not (options.profile or level.time_scale or level.rate == math.inf)
        passing = min(at_once, warmup // 2) if leads_in else warmup
        measured = self._trace or list(itertools.islice(self._samples, self._count(level)))
        like = self._typical(measured)
        first = schedule.batch_sizes(passing, like, at_once)
        lead_in = schedule.staggered(warmup - passing, like)
        if level.time_scale:
            return first, schedule.replay(measured, level.time_scale)
        if level.concurrency:
            return first, schedule.closed_loop(measured, level.concurrency, lead_in)
        return first, schedule.poisson(measured, level.rate or math.inf, lead_in, self._rng)

    def _count(self, level: Level) -> int:
        enough = _ROUNDS * (level.concurrency or 0)
        if level.rate and level.rate < math.inf:
            enough = math.ceil(_OPEN_LOOP_SECONDS * level.rate)
        return self._options.requests or max(_MIN_REQUESTS, enough)

    def _typical(self, measured: list[Sample]) -> Sample:
        if not (self._options.trace or self._options.dataset):
            return self._usual
        inputs = (each.input_tokens or estimate_tokens(each.messages or []) for each in measured)
        return Sample(
            input_tokens=statistics.median_low(inputs),
            output_tokens=statistics.median_low(each.output_tokens or 1 for each in measured),
        )

    def _read_trace(self, path: Path) -> list[Sample]:
        from agent.loadtest.workloads.traces import read_trace

        trace = read_trace(path, self._options.requests)
        if trace.skipped:
            logger.info("Left out %d rows of %s with no input or no output.", trace.skipped, path)
        return trace.samples

    def _that_fit(self, dataset: list[Sample], engine: Description) -> list[Sample]:
        options = self._options

        def fits(sample: Sample) -> bool:
            prompt = estimate_tokens(sample.messages or [])
            if options.input_tokens and prompt < options.input_tokens:
                return False
            output = options.output_tokens or sample.output_tokens or 0
            return (options.input_tokens or prompt) + output <= (engine.context_tokens or math.inf)

        kept = list(filter(fits, dataset))
        unfit = "shorter than --input-tokens or too long for the engine's context"
        if not kept:
            raise UsageError(f"Every prompt of {options.dataset} is {unfit}.")
        if len(kept) < len(dataset):
            logger.info("Left out %d prompts that are %s.", len(dataset) - len(kept), unfit)
        return kept
