"""Which engine a command starts. The catalog's `detect_command` replaces this."""

from collections.abc import Sequence
from pathlib import PurePosixPath

_PROGRAMS = {
    "text-generation-launcher": "tgi",
    "vllm": "vllm",
    "sglang": "sglang",
    "rtp_llm": "rtp-llm",
    "maga_transformer": "rtp-llm",
    "mlc_llm": "mlc-llm",
    "llama-server": "llamacpp",
    "llama": "llamacpp",
    "ollama": "ollama",
}


def detect_command(command: Sequence[str]) -> str | None:
    is_module = len(command) > 2 and command[1] == "-m"
    program = command[2].partition(".")[0] if is_module else PurePosixPath(command[0]).name
    return _PROGRAMS.get(program)
