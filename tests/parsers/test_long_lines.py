"""Nothing is timed here: at these lengths a pattern that is worse than linear would never end."""

import itertools

import pytest

from agent.engines.catalog import ENGINES
from agent.reading.batch import Batch
from parsers.formats.envelopes import MAX_LINE
from tests.support.logs import GOLDEN, lines_of, new_reader

FILLERS = ("9", " ", "a", "a ", '"', "'\\", "[", "(a) ", ": ", "a=", "\x1b[", "\r", "a.", "/")
OPENINGS_PER_BACKEND = 150


def telling_lines(backend):
    """One golden line of each shape, and the first lines of a start."""
    logs = [lines_of(log.read_bytes()) for log in GOLDEN if log.parent.name == backend]
    shapes = {"".join(filter(str.isalpha, line))[:45]: line for line in itertools.chain(*logs)}
    return logs[0][:3], list(shapes.values())[:: len(shapes) // OPENINGS_PER_BACKEND + 1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ENGINES)
def test_a_line_that_goes_on_and_on(backend):
    head, lines = telling_lines(backend)
    for number, (line, filler) in enumerate(zip(lines * 2, itertools.cycle(FILLERS))):
        length = MAX_LINE if number < 3 else MAX_LINE // 32
        opening = line[: len(line) * (number % 4 + 1) // 4][:600]
        # Before detection every parser reads the line; after it, one that is in a start.
        before = head if number % 3 else []
        reader = new_reader(backend if before else None)
        reader.feed(Batch([*before, (opening + filler * length)[:length]]))
        assert reader.state.lines.read == len(before) + 1
