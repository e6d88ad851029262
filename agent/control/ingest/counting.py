"""Turns the running totals in a worker's reports into counts for spans of time."""

import operator
from collections.abc import Sequence

from msgspec.structs import astuple, replace

from agent.control.fleet.clock import is_silent
from agent.control.fleet.counted import Counted
from agent.control.fleet.counts import Counts, Span
from agent.control.fleet.digest import Digest
from agent.schema.health import HealthState
from agent.schema.report import Report
from agent.schema.usage import Usage

# A worker that is back within this time of an orderly stop was restarted, and was paid for.
_RESTART = 600.0
# A worker that was silent for longer is taken to have been switched off.
_LONGEST_SILENCE = 86400.0
# For how long counts may wait for a log to be read or a model to load, and for a stall to show.
_LONGEST_WAIT = 900.0
_LONGEST_DOUBT = 180.0
_NOTHING = (0,) * len(Usage.__struct_fields__)


def count(report: Report, digest: Digest, last: Counted | None) -> tuple[Counted, Sequence[Span]]:
    """Return how far the worker has now been counted, and the spans since `last`."""
    sent, status = digest.sent or 0.0, report.status
    usage = status.usage
    totals = None if usage is None else tuple([total or 0 for total in astuple(usage)])
    # A goodbye's digest says "stopped", but the engine may outlive its sidecar.
    is_serving = status.health.state.traits.is_serving and not digest.has_lost_gpu
    now = Counted(sent, totals, is_serving, digest.starts, digest.goodbye)
    if last is None:
        # When the totals so far were gained is unknown.
        return now, ()
    if _must_wait(report, digest, last, now):
        return replace(last, waiting_since=last.waiting_since or sent), ()
    now.losses, now.episode, now.recovered = last.losses, last.episode, last.recovered
    gains: Sequence[int] = _NOTHING
    if totals is None:
        now.totals = last.totals
    elif last.totals is not None:
        # A power cut can undo a sidecar's last commits, whose lines it then reads again.
        now.totals = tuple(map(max, totals, last.totals))
        gains = tuple(map(operator.sub, now.totals, last.totals))
    start, served_until = _paid_from_and_served_until(report, digest, last, now)
    model = digest.model or ""
    if served_until in (start, sent):
        has_served = served_until > start
        counts = _counts(gains, sent - start, has_served, digest, usage)
        return now, (Span(model, start, sent, has_served, counts),)
    before = _counts(_NOTHING, served_until - start, True, digest, usage)
    after = _counts(gains, sent - served_until, False, digest, usage)
    return now, (
        Span(model, start, served_until, True, before),
        Span(model, served_until, sent, False, after),
    )


def in_new_epoch(last: Counted, sent: float) -> Counted:
    """Return where counting goes on when a worker has a new state folder, and new totals."""
    is_restart = sent - last.time <= _RESTART
    return replace(last, totals=_NOTHING, is_serving=last.is_serving and is_restart)


def _must_wait(report: Report, digest: Digest, last: Counted, now: Counted) -> bool:
    """Whether a later report will tell better what has happened since the last counted one."""
    waited = now.time - (last.waiting_since or now.time)
    if digest.goodbye or waited > _LONGEST_WAIT:
        return False
    state = digest.health.state
    if digest.catching_up or state == HealthState.UNKNOWN:
        return True
    if state == HealthState.LOADING:
        # The name that clients will ask for is often known only once the model has loaded.
        return digest.served_model is None
    # Clients wait and none is served. That may turn out to be a stall, which is dated back.
    if not (report.status.requests.open and now.totals and last.totals) or digest.trouble:
        return False
    is_quiet = _progress(now.totals) == _progress(last.totals)
    return is_quiet and now.is_serving and last.is_serving and waited < _LONGEST_DOUBT


def _progress(totals: Sequence[int]) -> tuple[int, int]:
    requests, failed, *_, tokens = totals
    return requests - failed, tokens


def _paid_from_and_served_until(
    report: Report, digest: Digest, last: Counted, now: Counted
) -> tuple[float, float]:
    start = min(last.time, now.time)
    was_running = last.is_serving and last.starts == now.starts
    if was_running and now.is_serving:
        return start, now.time  # whether or not its sidecar was there to see it
    resumed = max(start, min(last.waiting_since or now.time, now.time))
    if resumed - start > (_RESTART if last.goodbye else _LONGEST_SILENCE):
        return resumed, resumed
    trouble = digest.trouble
    if was_running and trouble and trouble.state == HealthState.STALLED:
        return start, max(start, min(trouble.since or now.time, now.time))
    has_gap = last.goodbye or is_silent(start, report.interval, resumed)
    return start, resumed if last.is_serving and not has_gap else start


def _counts(
    gains: Sequence[int], seconds: float, has_served: bool, digest: Digest, usage: Usage | None
) -> Counts:
    requests, *_, tokens = gains
    price = digest.price_per_hour
    usd = (price or 0.0) * seconds / 3600
    is_uncounted = usage is None or (usage.requests is None and has_served)
    is_tokenless = usage is None or (usage.output_tokens is None and bool(usage.requests))
    return Counts._make(
        (
            *gains,
            seconds,
            seconds if has_served else 0.0,
            usd,
            seconds if is_uncounted else 0.0,
            seconds if price is None else 0.0,
            tokens if price is None else 0.0,
            requests if is_tokenless else 0.0,
            usd if is_tokenless else 0.0,
        )
    )
