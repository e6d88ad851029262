"""What Python itself prints, whichever engine it runs."""

import re

# [rank0]: Traceback (most recent call last):
TRACEBACK = re.compile(r"(?:\[rank\d+\]: ?)?Traceback \(most recent call last\):")
# These come before tracebacks that the process survives.
SURVIVED = ("Exception ignored", "Exception in thread", "Exception in ASGI", "--- Logging error")
# vllm: error: unrecognized arguments: --modell secret-value
# A value is never matched: it may be a key that lost its flag.
BAD_FLAG = re.compile(
    r"(?:(?:vllm|sglang|MLC LLM)(?: [Ss]erve(?: CLI)?)?|[\w-]{1,40}\.py): error: "
    r"(?:unrecognized arguments(?:: -[\w-]{1,60})?|argument [\w/-]{1,80}|the following arguments)"
)
# ERROR:    [Errno 98] error while attempting to bind on address ('127.0.0.1', 8000): address already in use
PORT_IN_USE = "already in use"
