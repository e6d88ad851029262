"""Tells a text log from other files by its first bytes."""

import codecs
import re

HEAD = 4096
GZIP_MAGIC = b"\x1f\x8b"
UTF16_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Every control byte but bell, backspace, tab, the line ends, escape and our own mark.
_NOT_TEXT = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c\x1d\x1f]")


def is_binary(head: bytes) -> bool:
    # A crash or a truncation can leave a run of zeros in a text log.
    text = head[:HEAD].lstrip(b"\0")
    odd = len(_NOT_TEXT.findall(text.replace(b"\0", b"")))
    zero_runs = len(re.findall(rb"\0+", text))
    return odd + zero_runs > max(2, len(text) // 50)
