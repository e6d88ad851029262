"""Chooses and words the hint for a fault."""

import re
from collections.abc import Callable

from parsers.faults.crashes import Finding, Traceback
from parsers.faults.quoting import GAP
from parsers.patterns import regex
from parsers.redact import redact_failure
from parsers.rules import PLACEHOLDER, Fallback, Rules, compiled

# The placeholder for what to try about the parts that a traceback shows.
_BY_FRAMES = "by_frames"
_MAX_PARTS = 2
_BETWEEN_SENTENCES = regex(r"(?<=\.) (?=[A-Z])")


def fallback_for(finding: Finding, stages: set[str], rules: Rules, *, starting: bool) -> Fallback:
    """Return the first fallback whose conditions all hold. The last one has none."""
    during = "startup" if starting else "serving"
    chain = finding.traceback
    parts = set(chain.parts if chain else ())
    text = f"{finding.text} {chain.assertion}" if chain else finding.text
    return next(
        each
        for each in rules.fallbacks
        if each.during in (None, during)
        and (not each.stages or not stages.isdisjoint(each.stages))
        and (not each.parts or not parts.isdisjoint(each.parts))
        and (not each.raised or compiled(each.raised).fullmatch(finding.raised))
        and compiled(each.match).search(text)
    )


def filled(
    template: str,
    found: re.Match[str] | None,
    group: Callable[[str], str],
    rules: Rules,
    chain: Traceback | None = None,
) -> str:
    """Return the hint with its placeholders replaced, and with no sentence twice."""

    def value(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if found is not None and name in found.re.groupindex:
            return redact_failure(group(name))[:100] if found[name] else GAP
        # The frames of a handled exception are often those of a clean-up.
        if name == _BY_FRAMES and chain is not None and not chain.has("handled"):
            shown = [part.hint for part in rules.parts if part.id in chain.parts]
            return filled(" ".join(shown[:_MAX_PARTS]), None, group, rules)
        return rules.remedies[name]

    text = " ".join(PLACEHOLDER.sub(value, template).split())
    return " ".join(dict.fromkeys(_BETWEEN_SENTENCES.split(text)))
