"""Fault and advice rules, which are TOML. The caller reads the files and passes their content in.

docs/guides/own-rules.md describes the format.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from parsers.events import Certainty, ErrorKind
from parsers.patterns import any_of

# The files beside this one that apply to every engine. Of two rules that match a line and have
# the same rank, the earlier one wins.
SHARED_FILES = (
    "memory",
    "installation",
    "compilers",
    "devices",
    "distributed",
    "models",
    "host",
    "endings",
    "fallbacks",
    "parts",
    "advice",
)
PLACEHOLDER = re.compile(r"\{(\w+)\}")
# The sidecar gets the user's rules in one environment variable, which Linux limits to 128 KiB.
MAX_RULES_SIZE = 100_000
_ID = re.compile(r"[A-Za-z0-9][\w.:/-]{0,99}")

During = Literal["startup", "serving"]
# The engines' stages, and the activities that a traceback's frames show (see parsers.faults.frames).
StageName = Literal[
    "arguments",
    "import",
    "config",
    "download",
    "hub",
    "model_config",
    "tokenizer",
    "distributed",
    "weights",
    "compile",
    "profile",
    "kv_cache",
    "graphs",
    "warmup",
    "serve",
]


class RuleError(ValueError):
    """A rule file that cannot be used. The message names the rule and the reason."""


class _Rule(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, omit_defaults=True
):
    id: str
    during: During | None = None
    samples: tuple[str, ...] = ()


class Fault(_Rule, frozen=True, kw_only=True):
    match: str
    kind: ErrorKind = "crash"
    severity: Literal["fatal", "suspect", "request", "ignore", "stop"] = "suspect"
    hint: str = ""
    stages: tuple[StageName, ...] = ()
    rank: Literal["cause", "detail", "death", "consequence", "symptom"] = "cause"
    # The line may be about another process, so requests that succeed withdraw the failure.
    inferred: bool = False
    # False for a line that holds a command or its arguments.
    quote: bool = True

    @property
    def certainty(self) -> Certainty:
        return Certainty[self.rank.upper()]


class Fallback(_Rule, frozen=True, kw_only=True):
    """The kind and the hint of a fault that no rule matches."""

    kind: ErrorKind
    hint: str
    # A pattern for the exception's type, or for "assertion", "panic" or "arguments".
    raised: str = ""
    stages: tuple[StageName, ...] = ()
    # A pattern for the message, which is followed by the assert statement if one failed.
    match: str = ""
    # The ids of parts, one of which the traceback must show.
    parts: tuple[str, ...] = ()


class Part(_Rule, frozen=True, kw_only=True):
    """A feature or a library that a traceback's frames show, and what to try if it fails."""

    # A pattern for a frame, as "path/file.py:57 in function".
    frames: str
    hint: str
    # Every request passes through it, so it counts only where the exception was raised.
    innermost: bool = False


class Advice(_Rule, frozen=True, kw_only=True):
    match: str
    text: str
    # A line that cancels the advice, before or after it in the same start or model load.
    unless: str | None = None


class OlderWording(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Hints name the newest version's flags. This is what an older version is told instead."""

    before: str
    text: str
    instead: str

    def at(self, version: str | None) -> str:
        if version is not None:
            is_older = _numbers_of(version) < _numbers_of(self.before)
            return self.instead if is_older else self.text
        is_renamed = self.text.startswith("--") or self.text.isupper()
        return (
            f"{self.text} (before version {self.before}: {self.instead})"
            if is_renamed
            else self.text
        )


class AlreadySet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Words that a hint loses when the log shows that they would change nothing."""

    # A pattern for a whole setting, as "name=value", or for a traceback's part, as "part=id".
    when: str
    # A pattern for the words.
    text: str
    instead: str = ""


class RuleFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    fault: tuple[Fault, ...] = ()
    advice: tuple[Advice, ...] = ()
    fallback: tuple[Fallback, ...] = ()
    part: tuple[Part, ...] = ()
    # Sentences for the placeholders in shared hints, which an engine words with its own flags.
    remedies: dict[str, str] = {}
    older: tuple[OlderWording, ...] = ()
    already: tuple[AlreadySet, ...] = ()
    # A pattern for the engine's own files in a traceback, and for its name in a usage error.
    program: str | None = None
    # Further files beside this module that apply to the engine.
    include: tuple[str, ...] = ()


class Pattern(Protocol):
    def search(self, text: str, /) -> re.Match[str] | None: ...


# Rules are compiled when first used: a sidecar needs only those of its own engine.
compiled = functools.cache(re.compile)
Compiler = Callable[[str], Pattern]
Hit = tuple[Fault, re.Match[str]]


class Table:
    """The rules of several files, in order."""

    def __init__(self, files: Sequence[RuleFile], compile: Compiler = compiled) -> None:
        self.compile = compile
        self.faults = [rule for file in files for rule in file.fault]
        self.advice = [rule for file in files for rule in file.advice]
        self.fallbacks = [rule for file in files for rule in file.fallback]
        self.parts = [part for file in files for part in file.part]
        self.already = [words for file in files for words in file.already]
        self.older = [wording for file in files for wording in file.older]
        self.remedies = {k: v for file in reversed(files) for k, v in file.remedies.items()}
        self.program = next((file.program for file in files if file.program), None)
        # A flood of errors repeats a few lines.
        self.search = functools.lru_cache(maxsize=32)(self._search)

    def _search(self, text: str) -> list[Hit]:
        return [
            (rule, found)
            for rule in self.faults
            if (found := self.compile(rule.match).search(text))
        ]


class Rules:
    """All that applies to one engine: the user's rules, then its own, then the shared ones.

    The shipped ones are loaded when first used, since routine lines need none.
    """

    def __init__(
        self,
        user: Table,
        own: Callable[..., Table],
        shared: Callable[[], Table],
        *,
        keeps_whole_messages: bool = False,
    ) -> None:
        self.user = user
        self._load_own = own
        self._load_shared = shared
        # Only for a terminal. Nothing that is read with this set may be stored.
        self.keeps_whole_messages = keeps_whole_messages
        # The shared files that apply as the engine's own, besides those that it includes.
        self.further: tuple[str, ...] = ()
        # A flood of errors repeats a few frames.
        self.parts_in = functools.lru_cache(maxsize=256)(self._parts_in)

    @functools.cached_property
    def own(self) -> Table:
        return self._load_own(*self.further)

    @functools.cached_property
    def shared(self) -> Table:
        return self._load_shared()

    @functools.cached_property
    def remedies(self) -> dict[str, str]:
        return self.shared.remedies | self.own.remedies

    @functools.cached_property
    def fallbacks(self) -> list[Fallback]:
        return [*self.own.fallbacks, *self.shared.fallbacks]

    @functools.cached_property
    def parts(self) -> list[Part]:
        return [*self.own.parts, *self.shared.parts]

    def _parts_in(self, frame: str, *, innermost: bool) -> tuple[str, ...]:
        if frame.endswith("<module>"):
            return ()  # importing a part is not using it
        candidates = (part for part in self.parts if part.innermost == innermost)
        return tuple(part.id for part in candidates if compiled(part.frames).search(frame))

    @functools.cached_property
    def advice_at_startup(self) -> list[tuple[Advice, Compiler]]:
        return self._advice_except("serving")

    @functools.cached_property
    def advice_while_serving(self) -> list[tuple[Advice, Compiler]]:
        return self._advice_except("startup")

    def _advice_except(self, during: During) -> list[tuple[Advice, Compiler]]:
        return [
            (rule, table.compile)
            for table in (self.user, self.own)
            for rule in table.advice
            if rule.during != during
        ]

    def including(self, name: str) -> "Rules":
        """These rules and those of a library that the program turns out to use."""
        rules = Rules(
            self.user,
            self._load_own,
            self._load_shared,
            keeps_whole_messages=self.keeps_whole_messages,
        )
        rules.further = (*self.further, name)
        return rules

    def without_what_is_set(self, facts: Sequence[str], hint: str) -> str:
        """The hint without the steps that would change nothing. Each fact is "name=value"."""
        for words in self.own.already:
            if any(map(compiled(words.when).fullmatch, facts)):
                hint = compiled(words.text).sub(words.instead, hint)
        return hint

    def worded_for(self, version: str | None, hint: str) -> str:
        """The hint with the flags that this version of the engine has."""
        wordings = {wording.text: wording for wording in self.own.older}
        if not wordings:
            return hint
        pattern: re.Pattern[str] = compiled(any_of(*wordings))
        return pattern.sub(lambda text: wordings[text[0]].at(version), hint)

    def precedes(self, first: str | None, second: str | None) -> bool:
        """Whether the first of two rules comes earlier, which means that it is more specific."""
        rules = (*self.user.faults, *self.own.faults, *self.shared.faults)
        earlier = next((rule.id for rule in rules if rule.id in (first, second)), None)
        return first != second and first is not None and earlier == first

    def is_own_program(self, text: str) -> bool:
        """Benchmark clients are part of the engines' packages, and often share their log."""
        pattern = self.own.program
        return bool(pattern and compiled(pattern).search(text)) and "bench" not in text[-40:]


def _numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", version)[:3]))


def parse_user_rules(
    document: Mapping[str, Any], compile: Compiler = compiled, room: int = MAX_RULES_SIZE
) -> RuleFile:
    """Checks everything about a user's file, so that no rule can fail while a log is read.

    `room` is the number of bytes that earlier files have left of the limit.
    """
    if unknown := document.keys() - {"fault", "advice"}:
        raise RuleError(f"'{min(unknown)}' is unknown; rules begin with [[fault]] or [[advice]].")
    faults = list(_converted(document, "fault", Fault))
    advice = list(_converted(document, "advice", Advice))
    rules: list[Fault | Advice] = [*faults, *advice]
    if not rules:
        raise RuleError("it has no rule; rules begin with [[fault]] or [[advice]].")
    file = RuleFile(
        fault=tuple(replace(rule, samples=()) for rule in faults),
        advice=tuple(replace(rule, samples=()) for rule in advice),
    )
    # This comes first, since compiling the patterns takes most of the time.
    if size_of(file) > room:
        raise RuleError(
            f"all rules together take more than the limit of {MAX_RULES_SIZE:,} bytes, "
            "not counting samples and comments."
        )
    ((commonest, count),) = Counter(rule.id for rule in rules).most_common(1)
    if count > 1:
        raise RuleError(f"rule '{commonest}': another rule has the same id.")
    for rule in rules:
        try:
            _check(rule, compile)
        except (re.error, RecursionError, OverflowError) as error:
            message = f"rule '{rule.id}': its regular expression is invalid: {error}."
            raise RuleError(message) from error
        except RuleError as error:
            raise RuleError(f"rule '{rule.id}': {error}") from error
    return file


def size_of(file: RuleFile) -> int:
    return len(msgspec.json.encode(file))


_Shape = TypeVar("_Shape", Fault, Advice)


def _converted(document: Mapping[str, Any], name: str, shape: type[_Shape]) -> Iterator[_Shape]:
    tables = document.get(name, [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise RuleError(f"write [[{name}]], with double brackets, above each rule.")
    for number, table in enumerate(tables, 1):
        try:
            yield msgspec.convert(_lower_case(table), shape)
        except msgspec.ValidationError as error:
            title = f"rule '{table['id']}'" if "id" in table else f"[[{name}]] number {number}"
            raise RuleError(f"{title}: {error}.") from error


def _lower_case(table: dict[str, Any]) -> dict[str, Any]:
    choices = ("kind", "severity", "during", "rank")
    return {k: v.lower() if k in choices and isinstance(v, str) else v for k, v in table.items()}


def _check(rule: Fault | Advice, compile: Compiler) -> None:
    if not _ID.fullmatch(rule.id):
        raise RuleError("an id is 1 to 100 letters, digits, dots, dashes or underscores.")
    groups = compiled(rule.match).groupindex
    pattern = compile(rule.match)
    if pattern.search(""):
        raise RuleError("'match' also matches an empty line, so it would match every line.")
    if isinstance(rule, Advice) and rule.unless:
        compiled(rule.unless)
        compile(rule.unless)
    for name in PLACEHOLDER.findall(rule.hint if isinstance(rule, Fault) else rule.text):
        if name not in groups:
            raise RuleError(f"it uses {{{name}}}, but 'match' has no group (?P<{name}>...).")
    for number, sample in enumerate(rule.samples, 1):
        if not pattern.search(sample):
            raise RuleError(f"'match' does not match its sample number {number}.")
