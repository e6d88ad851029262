"""The entries that a report adds to its worker's timeline."""

from collections.abc import Iterator

from agent.control.fleet.digest import Digest
from agent.control.fleet.history import Event
from agent.render.describe import describe_sustained
from agent.render.units import duration
from agent.schema.status import LiveStatus


def news(status: LiveStatus, before: Digest, now: Digest, after_gap: bool) -> Iterator[Event]:
    """Yield what has changed, with at most one event of each kind."""
    time, has_started = now.sent or 0, now.starts != before.starts
    if has_started:
        yield Event(time, "start", f"start {now.starts}")
    if now.is_ready and (has_started or not before.is_ready):
        startup = status.startup
        stages = ", ".join(f"{each.name} {duration(each.seconds)}" for each in startup.stages)
        after = "" if startup.seconds is None else f" after {duration(startup.seconds)}"
        yield Event(time, "ready", f"ready{after} ({stages})" if stages else f"ready{after}")
    if now.restart_changes and (has_started or now.restart_changes != before.restart_changes):
        yield Event(time, "change", "; ".join(now.restart_changes))
    if now.findings or before.findings:
        yield from _findings(before, now, time)
    if now.health.state != before.health.state or after_gap:
        yield _health(before, now, time)
    if now.calibrations[-1:] != before.calibrations[-1:] and now.calibration and status.calibration:
        yield Event(time, "calibration", f"sustains {describe_sustained(status.calibration)}")


def silence(last: Digest, last_seen: float, now: float, *, is_excused: bool) -> Event:
    """Return a silence. It is no incident if it is excused by an outage of the server."""
    event = Event(last_seen, "silent", f"no report for {duration(round(now - last_seen))}")
    if is_excused:
        event.text += ", while the server was unavailable"
    elif not last.health.state.traits.is_final:
        event.cause = "silent"
    return event


def _findings(before: Digest, now: Digest, time: float) -> Iterator[Event]:
    earlier, current = ({each.id for each in side.findings} for side in (before, now))
    if new := [each for each in now.findings if each.id not in earlier]:
        hint = " ".join(each.hint for each in new).strip() or None
        yield Event(time, "finding", " ".join(each.text for each in new), hint)
    if ended := sorted(earlier - current):
        yield Event(time, "finding_ended", ", ".join(ended).replace("_", " "))


def _health(before: Digest, now: Digest, time: float) -> Event:
    state, trouble = now.health.state, now.trouble
    event = Event(time, "health", ": ".join(filter(None, (state, now.health.reason))))
    # A failure has an incident of its own, which holds its hint and evidence.
    if trouble and trouble.state == state != before.health.state and not trouble.kind:
        event.hint, event.evidence = trouble.hint, trouble.evidence
        event.cause = trouble.incident_cause
    return event
