"""The list of engines. Each has a folder here, with an engine.toml (see spec.py)."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from agent.engines.spec import EngineSpec, read_spec

__all__ = ["ENGINES", "GENERIC", "OPENAI", "EngineSpec", "detect_command", "engine_title"]

# Detection falls back on these: any server with the OpenAI routes, and any other program.
OPENAI = "openai"
GENERIC = "generic"
# Detection tries them in this order.
_NAMES = (
    "tgi",
    "vllm",
    "sglang",
    "rtp-llm",
    "mlc-llm",
    "llamacpp",
    "ollama",
    "ooba",
    "a1111",
    OPENAI,
    GENERIC,
)
_HERE = Path(__file__).parent

ENGINES = {name: read_spec(name, _HERE / name.replace("-", "_") / "engine.toml") for name in _NAMES}


def engine_title(name: str | None, version: str | None = None) -> str | None:
    """Return the engine's name as people write it, such as "vLLM 0.10.2"."""
    title = ENGINES[name].title if name in ENGINES else name
    return " ".join(filter(None, (title, version))) or None


def detect_command(command: Sequence[str]) -> str | None:
    """Return the engine that a command starts. One that dies at once may log no sign of its own."""
    is_module = len(command) > 2 and command[1] == "-m"
    program = command[2].partition(".")[0] if is_module else PurePosixPath(command[0]).name
    for name, spec in ENGINES.items():
        if spec.server is None or spec.server.landmark:
            continue
        if any(program == known.split()[0].partition(".")[0] for known in spec.server.commands):
            return name
    return None
