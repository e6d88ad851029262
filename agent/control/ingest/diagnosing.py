"""Says what is wrong with a worker, with the evidence and something to try."""

import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from agent.control.fleet.bounds import MAX_TEXT, bounded, short
from agent.control.fleet.digest import Digest
from agent.control.fleet.hangs import evidence_of
from agent.control.fleet.troubles import Trouble, cause_of
from agent.render.describe import describe_gpu
from agent.render.units import duration, number, size
from agent.schema.hardware import engine_gpus
from agent.schema.health import HealthState
from agent.schema.problems import Fault
from agent.schema.report import Report
from agent.schema.status import LiveStatus

_MAX_EVIDENCE = 10
# Failures that are closer together than this belong to one crash loop.
_LOOP_SECONDS = 600


def update(digest: Digest, last: Digest, report: Report, sent: float) -> None:
    """Set the trouble, which lasts through restarts until the engine serves or is stopped."""
    state, earlier = digest.health.state, last.trouble
    if digest.catching_up:  # the rest of the log may show an orderly stop, or a start
        digest.trouble = None if state.traits.is_serving else earlier
        return
    if not state.traits.needs_action:
        digest.trouble = None if state.traits.is_serving or state.traits.is_intended else earlier
        return
    trouble = digest.trouble = _describe(digest, report, earlier)
    if earlier and (earlier.state == state or earlier.id == trouble.id):
        trouble.since, trouble.began_earlier = earlier.since or last.since, earlier.began_earlier
    else:
        trouble.since, trouble.began_earlier = sent, digest.began_earlier
        age = report.time - (report.status.health_since or math.inf)
        if 0 <= age < sent:  # the sidecar knows, by its own clock
            trouble.since, trouble.began_earlier = sent - age, False
    if state in (HealthState.FAILED, HealthState.CRASH_LOOPING):
        first, latest = last.failures or (sent, sent)
        first = first if earlier or sent - latest < _LOOP_SECONDS else sent
        digest.failures = (first, sent)
        if state == HealthState.CRASH_LOOPING:
            trouble.since = min(first, trouble.since or sent)


def _describe(digest: Digest, report: Report, earlier: Trouble | None) -> Trouble:
    status, state = report.status, digest.health.state
    reason = digest.health.reason or state
    fault: Fault | None = status.failure
    if fault is None and state == HealthState.CRASH_LOOPING:  # the engine is starting again
        fault = next((each for each in reversed(report.incidents) if each.fatal), None)
        if fault is None and earlier and earlier.kind:
            return replace(earlier, state=state, text=reason)
    if fault:
        return Trouble(
            state=state,
            id=cause_of(fault.kind, fault.message, fault.rule),
            kind=fault.kind[:32],
            text=digest.health.reason or f"{fault.kind}: {fault.message}"[:MAX_TEXT],
            hint=short(fault.hint),
            evidence=_shortened(fault.evidence or [fault.message]),
        )
    cause, evidence = str(state), _observations(status, state)
    if status.hang:
        evidence = itertools.chain(evidence_of(status.hang), evidence)
    hint = short(status.health_hint) or state.traits.hint
    findings = [finding for finding in digest.findings if finding.id != "host_gpu_fault"]
    if state == HealthState.STUCK and status.startup.stage:
        cause = f"stuck {short(status.startup.stage)}"
    elif state == HealthState.DEGRADED and findings:
        # The cause stays while its finding does, so that a change of order sends no notice.
        causes = [f"degraded {each.id}" for each in findings]
        cause = earlier.id if earlier and earlier.id in causes else causes[0]
        hint = next((each.hint for each in findings if each.hint), hint)
        evidence = (each.text for each in findings)
    return Trouble(state=state, id=cause, text=reason, hint=hint, evidence=_shortened([*evidence]))


def _shortened(lines: list[str]) -> list[str]:
    return [line[:MAX_TEXT] for line in lines[:_MAX_EVIDENCE] if line]


def _observations(status: LiveStatus, state: str) -> Iterator[str]:
    """What an operator would log in to look at, for trouble that has no lines in the log."""
    load, startup, recent = status.load, status.startup, status.recent
    if state == HealthState.STUCK:
        for stage in startup.stages[-4:-1]:
            yield f"Stage {stage.name} took {duration(bounded(stage.seconds))}."
        done = "" if startup.progress is None else f" at {startup.progress:.0%}"
        yield f"The start stands in stage {startup.stage or 'unknown'}{done}."
    elif state == HealthState.UNREACHABLE:
        yield f"The health probe failed: {status.health.reason}. The log's phase is {status.phase}."
    elif load.running is not None:
        waiting = "" if load.waiting is None else f" and {number(load.waiting)} waiting"
        kv = "" if load.kv_usage is None else f"; the KV cache is {load.kv_usage:.0%} full"
        yield f"Requests: {number(load.running)} running{waiting}{kv}."
    else:
        yield f"The sidecar says: {status.health.reason or state}."
    if state == HealthState.DEGRADED and recent and recent.finished is not None:
        yield (
            f"In the last {duration(bounded(recent.seconds))}, {number(recent.finished)} requests "
            f"succeeded and {number(recent.failed)} failed."
        )
    if recent and recent.abandoned:
        yield f"Clients gave up on {number(recent.abandoned)} requests before their first token."
    if (process := status.process) and process.cpu_cores is not None:
        yield (
            f"The engine (pid {process.pid}) uses "
            f"{number(process.cpu_cores)} CPU cores and {size(process.memory)} of memory."
        )
    if (host := status.host) and host.memory_available is not None:
        yield f"The host has {size(host.memory_available)} of memory available."
    for gpu in engine_gpus(status.gpus)[:_MAX_EVIDENCE]:
        yield f"{gpu.name or 'GPU'}: {describe_gpu(gpu)}."
