"""What each request asks for."""

import itertools
import random
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from agent.engines.fields import Json

# The longest prompt or reply that a load test sends or asks for.
MAX_TOKENS = 10_000_000
# Every request's timings stay in memory until its run ends.
MAX_REQUESTS = 2_000_000


class Sample(msgspec.Struct, kw_only=True):
    # The length to generate, or to cut given messages down to.
    input_tokens: int | None = None
    output_tokens: int | None = None
    messages: list[dict[str, str]] | None = None
    # A synthetic prompt's start, as blocks: an id and its tokens. Equal ids are equal text.
    blocks: tuple[tuple[int, int], ...] = ()
    # Given messages of one group share their nonce, and so whatever start they have in common.
    group: str | None = None
    schema: Json | None = None
    # Seconds from the start of a trace.
    at: float | None = None


class Lengths(msgspec.Struct, frozen=True):
    """A normal distribution of token counts."""

    mean: int
    deviation: float = 0.0

    def draw(self, rng: random.Random, most: int | None = None) -> int:
        drawn = round(rng.gauss(self.mean, self.deviation))
        return max(1, min(drawn, most) if most else drawn)


def synthetic(rng: random.Random, groups: int = 0, prefix_tokens: int = 0) -> Iterator[Sample]:
    """Yield samples without end. With `groups`, each starts with one of that many prefixes."""
    while True:
        yield Sample(blocks=((rng.randrange(groups), prefix_tokens),) if groups else ())


def shuffled(dataset: Sequence[Sample], rng: random.Random) -> Iterator[Sample]:
    """Yield the dataset without end. A group stays in order, and is a new one when it repeats."""
    groups: dict[str | int, list[Sample]] = {}
    for index, sample in enumerate(dataset):
        groups.setdefault(index if sample.group is None else sample.group, []).append(sample)
    order = list(groups.values())
    for lap in itertools.count():
        rng.shuffle(order)
        for sample in itertools.chain.from_iterable(order):
            yield sample if sample.group is None else replace(sample, group=f"{lap} {sample.group}")


def sized(
    samples: Iterator[Sample],
    rng: random.Random,
    inputs: Lengths | None,
    outputs: Lengths | None,
    default_output: int,
    context_tokens: int | None,
) -> Iterator[Sample]:
    """Lengths that are given replace the sample's own. Drawn ones stay within the context."""
    for sample in samples:
        output = sample.output_tokens or default_output
        if outputs:
            output = outputs.draw(rng, context_tokens and context_tokens - 1)
        room = context_tokens and max(1, context_tokens - output)
        prompt = inputs.draw(rng, room) if inputs else sample.input_tokens
        yield replace(sample, input_tokens=prompt, output_tokens=output)
