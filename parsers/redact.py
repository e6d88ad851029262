"""What may leave the machine."""

import functools

from parsers.patterns import regex
from parsers.values import MASK, without_named_secrets, without_values

MAX_LENGTH = 300

_CONTROL = regex("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOUR = regex(r"\x1b\[[\d;]{0,30}m")
# Value error, ... [type=value_error, input_value=ArgsKwargs((), {'hf_token': '...
_PYDANTIC_INPUT = regex(r" ?\[type=\w+, input_value=.*")
# The password may have any character, so the credentials end only at the address's last "@".
_URL_CREDENTIALS = (
    # https://user:a?b@host   cannot be told from   https://host/?key=a@b
    regex(r"(://)[^\s?]*+\?[^\s@]*+@\S*"),
    # https://user:pass/word@host   An image's digest, as in model@sha256:0a1b, is no host.
    regex(r"(://)\S+(?=@(?!sha256:))"),
    # https://user:two words@host   or, where the line was cut,   https://user:passw
    regex(r"(://)[^\s/:\[\]]*:(?!\d{1,5}\b|[<{$…])(?:[^@]{1,100}(?=@\w)|[^\s'\"]+)"),
    # user:password@host
    regex(r"""((?<![^\s'"(=]))[\w.%-]+:(?!//)\S+(?=@(?!sha256:)\w)"""),
    # A URL parser that has stopped at a password's slash takes the first half for a port.
    # nonnumeric port: 'pass'   or   Port could not be cast to integer value as 'pass'
    regex(r"""((?:nonnumeric port:|[Ii]nvalid port:?|cast to integer value as) )['"]\S+"""),
)
_SECRETS = (
    *_URL_CREDENTIALS,
    # https://host/model.gguf?abc   or   Max retries exceeded with url: /m?X-Amz-Signature=abc
    regex(r"(/[^\s?/]*\?|\?(?=[\w%.-]+=))[^\s'\"]+"),
    # Bearer abc
    regex(r"(\b(?:Bearer|Basic(?= [A-Za-z0-9+/]*[A-Z0-9=])) )[^\s'\"]+"),
    # hf_abcdefghijklmnopqrstuvwxyz, sk-abcdefghijklmnop, and a JSON Web Token
    regex(
        r"()\b(?:hf_[A-Za-z0-9]{16,}|(?:sk-|ghp_|nvapi-)[\w-]{12,}|A[KS]IA\w{16}|eyJ[\w.-]{20,})"
    ),
)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)"""
_PROGRAM = r"""['"][\w./+-]{1,200}['"]"""
# Any argument can be a secret, whatever its flag is called, so only the program's name stays.
_ARGUMENTS = (
    # Command '['aws', 's3', 'cp', 'abc']' returned non-zero exit status 1.
    # Command 'curl -u abc' timed out after 5 seconds
    regex(
        rf"""(Command '(?!' )(?:[\[(]{_PROGRAM},|[\w./+-]{{1,200}}(?= ))?).+?"""
        r"(?=' (?:returned non-zero|died with|timed out)|$)"
    ),
    # process.cmdline()=['python3', '-m', 'sglang.launch_server', '--api-key', 'abc']
    regex(
        rf"""([\[(](?:{_PROGRAM},)?)(?=[^\]]{{0,1200}}?['"]--?[A-Za-z])(?: ?{_QUOTED},?){{2,}}"""
    ),
    # cmd="/usr/bin/runner --model abc"   or   argv: abc
    regex(
        rf"(?i)(\b(?:cmd|cmdline|argv|command(?: line| failed)?)(?:\(\))?[=:])(?! ?\[| not found)"
        rf" ?(?:{_QUOTED}|.+)"
    ),
    # the command `login ada abc` failed
    regex(
        r"""(?i)(\b(?:command|running|executing) (['"`])[\w./+-]{1,200}) (?!\[redacted)"""
        r"(?:.*(?=\2)|.+)"
    ),
)
# /home/ada/models   or   /mnt/nfs/home/ada   or   C:\Users\ada
_HOME = regex(
    r"(?<![\w.:/~-])(?:(?:/[\w.-]{1,40}){0,4}?/(?:homes?\d{0,2}|Users)/[\w.@-]+|/root(?![\w.-])"
    r"|[A-Za-z]:[\\/]+Users[\\/]+[^\\/'\":]{1,60}(?=[\\/]))"
)


def redact(text: str, limit: int = MAX_LENGTH) -> str:
    """One short line without control characters, or the secrets that their shape gives away.

    This cannot recognise a prompt: never pass it text that a request may have supplied.
    """
    text = _redacted(_cut_generously(text, limit))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def redact_failure(text: str, limit: int = MAX_LENGTH) -> str:
    """As `redact`, and also without argument lists or the name of a home folder."""
    return redact(_without_arguments(_cut_generously(text, limit)), limit)


def redact_quotation(text: str, limit: int = MAX_LENGTH) -> str:
    """As `redact_failure`, for a message that is quoted whole, and so may quote any setting."""
    text = _redacted(_without_arguments(_cut_generously(text, limit)))
    return redact(without_values(text), limit)


def printable(text: str) -> str:
    """Without the characters that would control a terminal. It keeps secrets and prompts."""
    return _CONTROL.sub(" ", _COLOUR.sub("", text))


def _cut_generously(text: str, limit: int) -> str:
    """Bounds the patterns' work. Half of a word may have lost what shows it to be a secret."""
    if len(text) <= 4 * limit:
        return text
    whole_words, _, last_word = text[: 4 * limit].rpartition(" ")
    return f"{whole_words} …" if whole_words else last_word


@functools.lru_cache(maxsize=32)  # a flood of errors repeats a few lines
def _without_arguments(text: str) -> str:
    for arguments in _ARGUMENTS:
        text = arguments.sub(rf"\g<1> {MASK}", text)
    return _HOME.sub("~", text)


@functools.lru_cache(maxsize=64)
def _redacted(text: str) -> str:
    text = _PYDANTIC_INPUT.sub("", _CONTROL.sub(" ", text)).strip()
    for secret in _SECRETS:
        text = secret.sub(rf"\g<1>{MASK}", text)
    return without_named_secrets(text)
