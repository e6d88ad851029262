"""The one table of backends, and detection."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from parsers.base import Parser
from parsers.engines.a1111.parser import A1111Parser
from parsers.engines.generic.openai import OpenAiParser
from parsers.engines.generic.parser import GenericParser
from parsers.engines.llamacpp.parser import LlamaCppParser
from parsers.engines.mlc_llm.parser import MlcLlmParser
from parsers.engines.ollama.parser import OllamaParser
from parsers.engines.ooba.parser import OobaParser
from parsers.engines.rtp_llm.parser import RtpLlmParser
from parsers.engines.sglang.parser import SglangParser
from parsers.engines.tgi.parser import TgiParser
from parsers.engines.vllm.parser import VllmParser
from parsers.patterns import regex

GENERIC, OPENAI = "generic", "openai"
_OF_TOKENS = ("ttft", "tpot")


class Backend(NamedTuple):
    title: str
    parser: type[Parser]
    # Programs or Python packages that start it.
    commands: tuple[str, ...] = ()
    # It has one model and is there to serve it, so a test at its start surprises nobody.
    calibrates_by_default: bool = True
    # If not, a process that ends in silence may have been asked to.
    logs_its_stop: bool = True
    # If not, its last figure for running requests stays in the log when they have all ended.
    logs_going_idle: bool = True
    # Engines that it starts, whose lines are in its log.
    embeds: tuple[str, ...] = ()
    # Other engines import it, so its files in a traceback name it only if no other's are there.
    is_library: bool = False
    # Its logged times begin when a request gets a slot.
    times_omit_queue: bool = False
    # It sends a stream's header, and logs its 200, before there is any token.
    opens_streams_early: bool = False
    # It can compute one request for minutes with no sign of it, while others wait their turn.
    works_in_silence: bool = False
    # The latencies that neither its log nor its metrics ever give.
    never_times: tuple[str, ...] = ()
    # Its log has no latency, whatever its flags.
    times_only_in_metrics: bool = False

    @property
    def package(self) -> str:
        """Its folder in parsers/engines."""
        return self.parser.__module__.split(".")[-2]


BACKENDS = {
    "tgi": Backend("TGI", TgiParser, ("text-generation-launcher",), never_times=_OF_TOKENS),
    "vllm": Backend(
        "vLLM",
        VllmParser,
        ("vllm",),
        is_library=True,
        times_only_in_metrics=True,
        opens_streams_early=True,
    ),
    "sglang": Backend(
        "SGLang", SglangParser, ("sglang",), logs_going_idle=False, opens_streams_early=True
    ),
    "rtp-llm": Backend("RTP-LLM", RtpLlmParser, ("rtp_llm", "maga_transformer")),
    "mlc-llm": Backend("MLC LLM", MlcLlmParser, ("mlc_llm",), opens_streams_early=True),
    "llamacpp": Backend(
        "llama.cpp",
        LlamaCppParser,
        ("llama-server", "llama"),
        times_omit_queue=True,
        works_in_silence=True,
    ),
    "ollama": Backend(
        "Ollama",
        OllamaParser,
        ("ollama",),
        calibrates_by_default=False,
        logs_its_stop=False,
        embeds=("llamacpp",),
        works_in_silence=True,
    ),
    "ooba": Backend(
        "text-generation-webui",
        OobaParser,
        calibrates_by_default=False,
        embeds=("llamacpp",),
        opens_streams_early=True,
        works_in_silence=True,
    ),
    "a1111": Backend(
        "Stable Diffusion web UI", A1111Parser, calibrates_by_default=False, works_in_silence=True
    ),
    OPENAI: Backend(
        "OpenAI-compatible server",
        OpenAiParser,
        calibrates_by_default=False,
        logs_its_stop=False,
        opens_streams_early=True,
        never_times=_OF_TOKENS,
    ),
    GENERIC: Backend(
        "Unknown program", GenericParser, calibrates_by_default=False, logs_its_stop=False
    ),
}


# RTP-LLM's files: main_0.log tells of its starts, so the others are read after it.
_READ_FIRST = regex(r"main(?:_0)?\.log")
# These look just like its access log, and tell of requests as they arrive.
_NEVER_READ = regex(r"query_access\w*\.log")


def reading_order(file_name: str) -> int | None:
    """Among an engine's files, lower is read first. None for one that would miscount."""
    return None if _NEVER_READ.match(file_name) else 0 if _READ_FIRST.match(file_name) else 1


def detect(line: str) -> str | None:
    """The backend that alone would print this line."""
    return next((name for name, row in BACKENDS.items() if row.parser.is_signature(line)), None)


def detect_command(command: Sequence[str]) -> str | None:
    """The backend that a command starts. One that dies at once may log nothing to know it by."""
    is_module = len(command) > 2 and command[1] == "-m"
    program = command[2].partition(".")[0] if is_module else PurePosixPath(command[0]).name
    return next((name for name, row in BACKENDS.items() if program in row.commands), None)
