"""Chooses and words the hint for a fault."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from parsers.faults.crashes import Finding
from parsers.faults.quoting import GAP
from parsers.faults.tracebacks import Traceback
from parsers.patterns import regex
from parsers.redact import redact_failure, redact_quotation
from parsers.rules import PLACEHOLDER, Fallback, Rules, compiled

_MAX_PARTS = 2
_MAX_FEATURES = 4
_BETWEEN_SENTENCES = regex(r"(?<=\.) (?=[A-Z])")
# ... is not supported. Please set VLLM_USE_V1=0 instead.
_INSTRUCTION = regex(
    r"(?:(?<=[.!:;,] )|(?<=\w\.))(?:(?:Please|please|Either|You (?:can|may|should|must|need to)) |(?=[A-Z]))"
    r"(?i:(?:either )?(?:set|unset|use|pass|try|consider|add|remove|enable|disable|install|upgrade|update"
    r"|increase|decrease|reduce|lower|specify|provide|run|choose|switch|make sure|ensure)\b)"
    r" .{4,200}?(?=\.(?: |$)|$)"
)


class Circumstances(NamedTuple):
    """What a hint can draw on besides the line that it is about."""

    chain: Traceback | None = None
    settings: Mapping[str, str] = {}


def fallback_for(finding: Finding, stages: set[str], rules: Rules, *, starting: bool) -> Fallback:
    """Return the first fallback whose conditions all hold. The last one has none."""
    during = "startup" if starting else "serving"
    chain = finding.traceback
    text = f"{finding.raised}: {finding.text}" if finding.form == "reason" else finding.text
    text = text.partition(" [type=")[0]  # Pydantic's own note on the error
    text = f"{text} {chain.assertion}" if chain else text
    return next(
        each
        for each in rules.fallbacks
        if each.during in (None, during)
        and (not each.stages or not stages.isdisjoint(each.stages))
        and _suits_frames(each, chain or Traceback(0))
        and (not each.raised or compiled(each.raised).fullmatch(finding.raised))
        and compiled(each.match).search(text)
    )


def _suits_frames(fallback: Fallback, chain: Traceback) -> bool:
    place = chain.place
    return (
        (not fallback.parts or not set(chain.parts).isdisjoint(fallback.parts))
        and fallback.origin in (None, place and place.origin)
        and fallback.deliberate in (None, chain.is_deliberate)
        and compiled(fallback.frames).search(place.frame if place else "") is not None
    )


def instruction_in(finding: Finding) -> str:
    """Return what a message that may be quoted tells an operator to do, since it may be cut off."""
    chain = finding.traceback
    if chain is not None and not (chain.is_deliberate or finding.form == "reason"):
        return ""  # PyTorch's advice is for the engine's programmers
    found = _INSTRUCTION.search(redact_quotation(finding.text, limit=len(finding.text)))
    return f'The message says: "{found[0].rstrip(".")}".' if found else ""


def for_dumped_frame(frame: str, rules: Rules) -> str:
    """Return what to try about the part in which native code has crashed, if it is a known one."""
    parts = [*rules.parts_in(frame, innermost=True), *rules.parts_in(frame, innermost=False)]
    return _by_frames(Circumstances(Traceback(0, parts=parts)), rules)


def filled(
    template: str,
    found: re.Match[str] | None,
    group: Callable[[str], str],
    rules: Rules,
    circumstances: Circumstances = Circumstances(),  # noqa: B008
) -> str:
    """Return the hint with its placeholders replaced, and with no sentence twice."""

    def value(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if found is not None and name in found.re.groupindex:
            return redact_failure(group(name))[:100] if found[name] else GAP
        worder = _WORDERS.get(name)
        return (worder and worder(circumstances, rules)) or rules.remedies[name]

    text = " ".join(PLACEHOLDER.sub(value, template).split())
    return " ".join(dict.fromkeys(_BETWEEN_SENTENCES.split(text)))


def _by_frames(circumstances: Circumstances, rules: Rules) -> str:
    chain = circumstances.chain
    # The frames of a handled exception are often those of a clean-up.
    if chain is None or chain.has("handled"):
        return ""
    # Of the parts that have the same remedy, the first says the most.
    by_remedy: dict[object, str] = {}
    for part in rules.parts:
        if part.id in chain.parts:
            by_remedy.setdefault(tuple(PLACEHOLDER.findall(part.hint)) or part.id, part.hint)
    return filled(" ".join(list(by_remedy.values())[:_MAX_PARTS]), None, str, rules)


def _by_settings(circumstances: Circumstances, rules: Rules) -> str:
    settings = [f"{name}={value}" for name, value in circumstances.settings.items()]
    flags = [
        feature.flag
        for feature in rules.for_exceptions.features
        if any(map(compiled(feature.when).fullmatch, settings))
    ]
    if not flags:
        return ""
    *first, last = flags[:_MAX_FEATURES]
    if not first:
        return f"This start uses {last}, so try without it."
    return f"This start uses {', '.join(first)} and {last}, so try without them, one at a time."


def _suspects(circumstances: Circumstances, rules: Rules) -> str:
    return _by_frames(circumstances, rules) or _by_settings(circumstances, rules)


def _place(circumstances: Circumstances, _: Rules) -> str:
    place = circumstances.chain and circumstances.chain.place
    if not place:
        return ""
    path, _in, function = place.frame.partition(" in ")
    file = "/".join(path.split("/")[-2:])
    return file if function[:1] in ("", "<") else f"{function} ({file})"


def _library(circumstances: Circumstances, _: Rules) -> str:
    place = circumstances.chain and circumstances.chain.place
    return place.package if place and place.origin == "library" else ""


# Where one of these has nothing to say, the remedy of the same name stands in.
_WORDERS: dict[str, Callable[[Circumstances, Rules], str]] = {
    "by_frames": _by_frames,
    "by_settings": _by_settings,
    "suspects": _suspects,
    "place": _place,
    "library": _library,
}
