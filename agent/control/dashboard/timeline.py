"""Shortens a worker's timeline, in which a crash loop would repeat a few entries many times."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from agent.control.fleet.history import Event

# So many alike entries are a loop, if none is further than this from the next.
_MIN_REPEATS = 3
_MAX_PAUSE = 900


class Entry(NamedTuple):
    # The latest of its events.
    event: Event
    first: float
    times: int


def entries(events: Sequence[Event]) -> list[Entry]:
    """Return the entries for events that are newest first. Only the latest has a given hint."""
    alike: dict[tuple[str, str], list[Event]] = defaultdict(list)
    for event in events:
        alike[event.kind, re.sub(r"[0-9][0-9.,]*", "", event.text)].append(event)
    by_event = {}
    for run in (run for same in alike.values() for run in _runs(same)):
        if len(run) >= _MIN_REPEATS:
            by_event[id(run[0])] = Entry(run[0], run[-1].time, len(run))
        else:
            by_event |= {id(event): Entry(event, event.time, 1) for event in run}
    in_order = [by_event[id(event)] for event in events if id(event) in by_event]
    return list(_without_repeated_hints(in_order))


def _runs(events: Sequence[Event]) -> list[list[Event]]:
    runs: list[list[Event]] = []
    for event in events:
        if runs and runs[-1][-1].time - event.time <= _MAX_PAUSE:
            runs[-1].append(event)
        else:
            runs.append([event])
    return runs


def _without_repeated_hints(entries: Sequence[Entry]) -> Iterator[Entry]:
    given = set()
    for entry in entries:
        hint = entry.event.hint
        yield entry._replace(event=replace(entry.event, hint=None)) if hint in given else entry
        given.add(hint)
