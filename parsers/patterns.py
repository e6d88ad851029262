"""Regular expressions that are compiled when first used.

A log needs only a few of the parsers' patterns, and compiling all would double the start-up time.
"""

import re
from typing import cast


class _Lazy:
    def __init__(self, source: str, flags: int) -> None:
        self._source, self._flags = source, flags

    def __getattr__(self, name: str) -> object:
        value = getattr(re.compile(self._source, self._flags), name)
        setattr(self, name, value)
        return value


def regex(source: str, flags: int = 0) -> re.Pattern[str]:
    return cast("re.Pattern[str]", _Lazy(source, flags))


def any_of(*texts: str) -> str:
    """A pattern for any one of these literal texts."""
    return f"(?:{'|'.join(map(re.escape, texts))})"


def repeated(source: str) -> str:
    """A pattern for any number of `source`, which gives none of them back.

    Early releases of Python 3.11, such as Debian 12's, go on from wherever the last try failed.
    The alternative that never matches takes them back to where that try began.
    """
    return f"(?:{source}|(?!))*+"
