"""Failures of the ggml library, which llama.cpp and Ollama both run on."""

import re

from parsers.causes import Causes, cause
from parsers.events import Certainty, Diagnosis

CAUSES = (
    # ggml_aligned_malloc: insufficient memory (attempted to allocate 21976.88 MB)
    cause(
        r"insufficient memory|cudaMalloc failed: out of memory|ErrorOutOfDeviceMemory"
        r"|(?:failed|unable) to allocate (?:\w+ ){0,2}buffer",
        "oom",
    ),
    # llama_model_load: error loading model: tensor 'output.weight' data is not within the file bounds
    cause(r"failed to open GGUF file|error loading model|invalid magic", "model_load"),
)
# /src/ggml.c:1925: GGML_ASSERT(a->ne[0] == b->ne[0]) failed   or   CUDA error: out of memory
_ABORT = re.compile(
    r"(?:CUDA|ROCm) error: |\S{1,300}:\d+: (?P<words>GGML_ASSERT|fatal error)"
    r"|(?P<terminate>terminate called)| +what\(\): "
)


def read_abort(text: str, causes: Causes, *, trusted: bool) -> Diagnosis | None:
    abort = _ABORT.match(text)
    if abort is None:
        return None
    known = causes.find(text.removeprefix("  what():  "), trusted=trusted)
    words = abort["words"] or abort["terminate"] or "an uncaught C++ exception"
    certainty = Certainty.SYMPTOM if abort["terminate"] else Certainty.DETAIL
    return known or causes.diagnosis("crash", text if trusted else words, certainty)
