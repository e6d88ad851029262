"""The reference page of the status document."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import msgspec.inspect as shapes

from agent.schema.calibration import Calibration
from agent.schema.capacity import PerformanceModel
from agent.schema.figures import FIGURES
from agent.schema.problems import Incident
from agent.schema.status import LiveStatus, Status
from parsers.events import Facts

INTRODUCTION = """\
# The status document

<!-- Generated from the types in agent/schema by `make docs`. Edit those, not this page. -->

`inspect --json` prints a [Status](#status), with a list of [incidents](#incident). A running
sidecar has a [LiveStatus](#livestatus), which adds to it. A value that is not known is `null`.
Times are in seconds, and sizes in bytes.
"""
# These are shown on another page, or are of use only to enginewatch itself.
NOT_EXPANDED = (Calibration, PerformanceModel)
# The parsers' own fields, which have no comment.
FACTS = {
    (Facts, "engine_version"): "The engine's version.",
    (Facts, "model"): "The model that it loaded.",
}
LINKS = {
    "Status.restart_changes": "[restarts](../guides/slow.md#see-what-changed-at-a-restart)",
    "Status.requests": "[the account of requests](../concepts/requests.md)",
    "Status.errors": "[the kinds](../concepts/health.md#errors)",
    "Fault.rule": "[rules](../guides/own-rules.md)",
    "LiveStatus.id": "[the options](options.md)",
    "LiveStatus.health": "[health](../concepts/health.md)",
    "LiveStatus.catching_up": "[long logs](../concepts/health.md#starting-beside-a-long-log)",
    "LiveStatus.findings": "[findings](../concepts/findings.md)",
    "LiveStatus.estimate": "[capacity](../concepts/capacity.md)",
    "LiveStatus.gpus": "[hardware faults](../guides/gpus.md#hardware-faults)",
    "LiveStatus.calibration": "[calibration](../concepts/capacity.md#calibration) and "
    "[its fields](results.md)",
    "LiveStatus.warnings": "[what cannot be seen](../concepts/requests.md#what-cannot-be-seen)",
    "Recent.abandoned": "[outcomes](../concepts/requests.md#outcomes)",
    "Estimate.limited_by": "[the estimate](../concepts/capacity.md#the-estimate)",
}


def render() -> str:
    """Return the page, with a section for each type that the status holds."""
    known = FACTS | _helps()
    structs: list[Any] = [Status, LiveStatus, Incident]
    sections = [INTRODUCTION]
    for struct in structs:  # the list grows as types are found
        parent = struct.__base__ if struct.__base__ in (Status, Incident.__base__) else None
        inherited = parent.__struct_fields__ if parent else ()
        lines = [f"## {struct.__name__}", ""]
        if struct.__doc__:
            lines += [struct.__doc__.splitlines()[0], ""]
        if parent:
            lines += [f"It has every field of {_link(parent)}, and these.", ""]
        lines += ["| Field | Meaning |", "|---|---|"]
        for name, shape in _fields(struct).items():
            if name not in inherited:
                held = [part.cls for part in _parts(shape) if _is_expanded(part)]
                structs += [cls for cls in held if cls not in structs]
                lines.append(f"| `{name}` | {_meaning(struct, name, shape, known)} |")
        sections.append("\n".join(lines) + "\n")
    return "\n".join(sections)


def _meaning(struct: Any, name: str, shape: Any, known: dict[tuple[Any, str], str]) -> str:
    owner = next(cls for cls in struct.__mro__ if name in inspect.get_annotations(cls))
    sentences = [text for text in (known.get((owner, name)), _comment(owner, name)) if text]
    if not sentences:
        raise ValueError(f"{owner.__name__}.{name} needs a comment, or a row among the figures.")
    for part in _parts(shape):
        if _is_expanded(part):
            sentences.append(f"See {_link(part.cls)}.")
        elif isinstance(part, shapes.LiteralType | shapes.EnumType):
            values = part.values if isinstance(part, shapes.LiteralType) else tuple(part.cls)
            sentences.append(f"One of {', '.join(f'`{value}`' for value in values)}.")
    if link := LINKS.get(f"{owner.__name__}.{name}"):
        sentences.append(f"Read about {link}.")
    return " ".join(sentences)


def _comment(owner: type, name: str) -> str:
    """Return the comment above a field, or beside it."""
    field = rf"((?:^    # .*\n)*)^    {name}: (.*)"
    above, beside = re.findall(field, inspect.getsource(owner), re.MULTILINE)[0]
    return " ".join(re.findall("# (.*)", above + beside))


def _helps() -> dict[tuple[Any, str], str]:
    """Return the help of each figure, by the type and the field that it is in."""
    helps = {}
    for figure in FIGURES:
        if figure.path:
            *parents, name = figure.path.split(".")
            struct: Any = LiveStatus
            for parent in parents:
                parts = _parts(_fields(struct)[parent])
                struct = next(part.cls for part in parts if isinstance(part, shapes.StructType))
            owner = next(cls for cls in struct.__mro__ if name in inspect.get_annotations(cls))
            helps[owner, name] = re.sub("^1 ", "True ", figure.help)
    return helps


def _fields(struct: Any) -> dict[str, Any]:
    shape: Any = shapes.type_info(struct)
    return {field.name: field.type for field in shape.fields}


def _parts(shape: Any) -> Iterator[Any]:
    """Yield the types within a union or a list."""
    if isinstance(shape, shapes.UnionType):
        for member in shape.types:
            yield from _parts(member)
    else:
        yield shape.item_type if isinstance(shape, shapes.ListType) else shape


def _is_expanded(shape: Any) -> bool:
    return isinstance(shape, shapes.StructType) and shape.cls not in NOT_EXPANDED


def _link(struct: Any) -> str:
    return f"[{struct.__name__}](#{struct.__name__.lower()})"
