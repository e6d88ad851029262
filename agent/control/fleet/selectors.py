"""Chooses workers by a pattern of their ids, or by a label."""

import fnmatch

from agent.control.fleet.views import WorkerView


def matches(selector: str, worker: WorkerView) -> bool:
    """Return whether a worker has an id that fits this pattern, or this label as KEY=VALUE."""
    key, is_label, value = selector.partition("=")
    if is_label:
        return worker.digest.labels.get(key) == value
    return fnmatch.fnmatchcase(worker.id, selector)
