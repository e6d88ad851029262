"""How an engine is set up, and how that differs between two starts."""

from collections.abc import Mapping

from msgspec.structs import asdict

from agent.render.describe import CAPACITY_TITLES
from agent.schema.setup import EngineSetup
from parsers.events import Setting

# Present once the command line has been read, so that a flag that is absent was not given.
_HAS_FLAGS = "command line"
# The cache takes what memory is free, which differs a little from start to start.
_CACHE_NOISE = 0.05
_KV_TOKENS = CAPACITY_TITLES["kv_tokens"]


def by_name(setup: EngineSetup, *, loads_models: bool) -> dict[str, Setting]:
    """Return what is known of a set-up, under the names that an operator would read."""
    known: dict[str, Setting | None] = {"version": setup.version}
    # A server that loads models as it runs has no one model or capacity.
    if not loads_models:
        known["model"] = setup.model
        known |= {CAPACITY_TITLES[name]: value for name, value in asdict(setup.limits).items()}
    known |= {f"setting {name}": value for name, value in setup.settings.items()}
    if setup.flags is not None:
        known[_HAS_FLAGS] = True
        known |= {f"flag {name}": value for name, value in setup.flags.items()}
    return {name: value for name, value in known.items() if value is not None}


def describe_changes(old: Mapping[str, Setting], new: Mapping[str, Setting]) -> list[str]:
    """Such as "KV cache tokens: 23,296 to 768"."""

    def lists(kind: str) -> bool:
        """Whether both name all that was set, so that a missing name means the default."""
        marker = _HAS_FLAGS if kind == "flag" else f"{kind} "
        return all(any(name.startswith(marker) for name in each) for each in (old, new))

    changes = []
    for name in dict.fromkeys((*new, *old)):
        before, after, (kind, _, title) = old.get(name), new.get(name), name.partition(" ")
        is_listed = kind in ("flag", "setting")
        if before == after or (None in (before, after) and not (is_listed and lists(kind))):
            continue
        if name == _KV_TOKENS and abs(float(after or 0) / float(before or 1) - 1) < _CACHE_NOISE:
            continue
        changes.append(f"{title if is_listed else name}: {_shown(before)} to {_shown(after)}")
    return changes


def _shown(value: Setting | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
