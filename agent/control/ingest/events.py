"""The entries that a report adds to its worker's timeline."""

from collections.abc import Iterator

from msgspec.structs import replace

from agent.control.fleet.digest import Digest, Spell
from agent.control.fleet.hangs import bounded_hang
from agent.control.fleet.history import Event
from agent.render.describe import describe_sustained
from agent.render.units import duration
from agent.schema.health import HealthState
from agent.schema.report import Report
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


def follow_spell(report: Report, before: Digest, now: Digest) -> tuple[int, Event] | None:
    """Note in `now` the spell that it is in. Return that spell's event again if it has new stacks.

    Reading the stacks takes a few seconds, so they may come after the change of state.
    """
    state, trouble = now.health.state, now.trouble
    if not trouble or state not in (HealthState.STUCK, HealthState.STALLED):
        return None
    spell = before.spell if state == before.health.state else None
    if spell is None:
        spell = Spell(sequence=report.sequence, time=now.sent or 0, cause=trouble.incident_cause)
    now.spell = spell
    hang = report.status.hang and bounded_hang(report.status.hang)
    if hang is None or hang.summary == spell.hang:
        return None
    now.spell = replace(spell, hang=hang.summary)
    event = Event(spell.time, "health", _health_text(now), trouble.hint, trouble.evidence)
    return spell.sequence, replace(event, cause=spell.cause, hang=hang)


def silence(last: Digest, last_seen: float, now: float, *, is_excused: bool) -> Event:
    """Return a silence. It is no incident if it is excused by an outage of the server."""
    event = Event(last_seen, "silent", f"no report for {duration(round(now - last_seen))}")
    if is_excused:
        event.text += ", while the server was unavailable"
    elif not last.health.state.traits.is_final:
        event.cause = "silent"
    return event


def retirement(time: float) -> Event:
    return Event(time, "retired", "retired by an operator")


def restoration(time: float, *, by_operator: bool) -> Event:
    reason = (
        "by an operator" if by_operator else "because a sidecar with a new state folder reported"
    )
    return Event(time, "restored", f"restored {reason}")


def _findings(before: Digest, now: Digest, time: float) -> Iterator[Event]:
    earlier, current = ({each.id for each in side.findings} for side in (before, now))
    if new := [each for each in now.findings if each.id not in earlier]:
        hint = " ".join(each.hint for each in new).strip() or None
        yield Event(time, "finding", " ".join(each.text for each in new), hint)
    if ended := [each for each in before.findings if each.id not in current]:
        names = ", ".join(sorted(each.id for each in ended)).replace("_", " ")
        since = min((each.since for each in ended if each.since), default=None)
        evidence = [each.text for each in ended]
        yield Event(time, "finding_ended", names, evidence=evidence, since=since)


def _health(before: Digest, now: Digest, time: float) -> Event:
    state, trouble = now.health.state, now.trouble
    event = Event(time, "health", _health_text(now))
    # A failure has an incident of its own, which holds its hint and evidence.
    if trouble and trouble.state == state != before.health.state and not trouble.kind:
        event.hint, event.evidence = trouble.hint, trouble.evidence
        event.cause = trouble.incident_cause
    return event


def _health_text(digest: Digest) -> str:
    return ": ".join(filter(None, (digest.health.state, digest.health.reason)))
