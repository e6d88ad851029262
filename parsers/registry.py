"""The one table of backends, and detection."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from parsers.base import Parser
from parsers.llamacpp import LlamaCppParser
from parsers.tgi import TgiParser
from parsers.vllm import VllmParser


class Backend(NamedTuple):
    title: str
    parser: type[Parser]
    # Programs or Python packages that start it.
    commands: tuple[str, ...]


BACKENDS = {
    "tgi": Backend("TGI", TgiParser, ("text-generation-launcher",)),
    "vllm": Backend("vLLM", VllmParser, ("vllm",)),
    "llamacpp": Backend("llama.cpp", LlamaCppParser, ("llama-server",)),
}


def detect(line: str) -> str | None:
    """The backend that alone would print this line."""
    return next((name for name, row in BACKENDS.items() if row.parser.recognises(line)), None)


def detect_command(command: Sequence[str]) -> str | None:
    """The backend that a command starts. One that dies at once may log nothing to know it by."""
    is_module = len(command) > 2 and command[1] == "-m"
    program = command[2].partition(".")[0] if is_module else PurePosixPath(command[0]).name
    return next((name for name, row in BACKENDS.items() if program in row.commands), None)
