"""Recognises an engine's server by its command line.

A command line can hold keys, so only a port number and an IP address are ever taken from one.
"""

import contextlib
import hashlib
import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit


class Server(NamedTuple):
    backend: str
    # Programs, scripts or Python modules, each with the subcommand that it needs, if any.
    commands: tuple[str, ...]
    default_port: int
    port_flags: tuple[str, ...] = ("--port",)
    port_variable: str = ""
    host_variable: str = ""
    # For a script with a common name: a file that must be beside it.
    landmark: str = ""
    # It takes the next free port if its default is in use.
    picks_a_port: bool = False
    # The default port of earlier versions.
    older_port: int | None = None


_SERVERS = (
    Server(
        "llamacpp",
        ("llama-server", "llama serve", "llama server"),
        9931,
        port_variable="LLAMA_ARG_PORT",
        host_variable="LLAMA_ARG_HOST",
        older_port=8080,
    ),
    Server("ollama", ("ollama serve", "ollama start"), 11434),
    Server(
        "vllm",
        (
            "vllm serve",
            "vllm.entrypoints.cli.main serve",
            "vllm.entrypoints.openai.api_server",
            "vllm.entrypoints.api_server",
        ),
        8000,
    ),
    Server("sglang", ("sglang serve", "sglang.launch_server"), 30000),
    Server("tgi", ("text-generation-launcher",), 3000, ("--port", "-p"), "PORT"),
    Server(
        "rtp-llm",
        ("rtp_llm.start_server", "maga_transformer.start_server"),
        8088,
        ("--start_port",),
        "START_PORT",
    ),
    Server("mlc-llm", ("mlc_llm serve",), 8000),
    Server("ooba", ("server.py",), 5000, ("--api-port",), landmark="modules/text_generation.py"),
    Server(
        "a1111", ("launch.py", "webui.py"), 7860, landmark="modules/sd_models.py", picks_a_port=True
    ),
)
_BY_COMMAND = {command: server for server in _SERVERS for command in server.commands}
_PYTHON = re.compile(r"python[\d.]*t?")
_PYTHON_FLAGS_WITH_VALUES = ("-W", "-X")
_NOT_SERVING = frozenset(("-h", "--help", "--usage", "--version", "--list-devices"))
_TLS_FLAGS = ("--ssl-certfile", "--ssl-cert-file", "--tls-certfile")


class Command(NamedTuple):
    server: Server
    arguments: Sequence[str]


class Binding(NamedTuple):
    """Where a command asks to listen."""

    # None if only the socket can tell, because of a configuration file or port 0.
    port: int | None
    # It may listen on another port than `port`.
    may_differ: bool
    # A particular address, other than the usual loopback and wildcard ones.
    host: str | None
    uses_tls: bool
    # Tells apart the engines whose port is not known.
    config_digest: str | None
    # It listens here instead if it is an earlier version.
    older_port: int | None = None


def recognise(pid: int, words: Sequence[str]) -> Command | None:
    if words and _PYTHON.fullmatch(words[0].rpartition("/")[2]):
        words = _after_interpreter(words[1:])
    if not words:
        return None
    program, arguments = words[0].rpartition("/")[2], words[1:]
    server = _BY_COMMAND.get(program) or _BY_COMMAND.get(" ".join((program, *arguments[:1])))
    if server is None or _NOT_SERVING.intersection(arguments):
        return None
    if server.landmark:
        base = "root" if words[0].startswith("/") else "cwd"
        folder = Path(f"/proc/{pid}/{base}/{words[0]}").parent
        if not os.path.isfile(folder / server.landmark):  # noqa: PTH113 (it never raises)
            return None
    return Command(server, arguments)


def binding_of(pid: int, command: Command, environment: Mapping[str, str]) -> Binding:
    server, arguments = command
    port = _value(arguments, server.port_flags) or environment.get(server.port_variable or "=")
    host = _value(arguments, ("--host",)) or environment.get(server.host_variable or "=")
    if server.backend == "ollama":
        host, port = _ollama_address(environment.get("OLLAMA_HOST", ""))
    config, digest = _value(arguments, ("--config",)), None
    number: int | None = server.default_port
    if port and re.fullmatch(r"[0-9]{1,5}", port):
        number = int(port) or None
    elif config:
        number = None
        with contextlib.suppress(OSError):
            config = str(Path(f"/proc/{pid}/cwd").readlink() / config)
        digest = short_digest(config)
    may_differ = number is None or (server.picks_a_port and not port)
    uses_tls = bool(_value(arguments, _TLS_FLAGS) or environment.get("LLAMA_ARG_SSL_CERT_FILE"))
    return Binding(
        number, may_differ, _particular(host), uses_tls, digest, None if port else server.older_port
    )


def short_digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _after_interpreter(words: Sequence[str]) -> Sequence[str]:
    """The script or module that Python runs, and its arguments."""
    index = 0
    while index < len(words) and (word := words[index]).startswith("-"):
        if module := re.fullmatch(r"-[bBdEIOPqsSuv]*m(.*)", word):
            return [*filter(None, [module[1]]), *words[index + 1 :]]
        if re.match(r"-[bBdEIOPqsSuv]*c", word):
            return ()
        index += 2 if word in _PYTHON_FLAGS_WITH_VALUES else 1
    return words[index:]


def _value(arguments: Sequence[str], flags: Sequence[str]) -> str | None:
    """The last one counts, as it does for the engines."""
    found = None
    for word, following in zip(arguments, (*arguments[1:], ""), strict=False):
        flag, equals, value = word.partition("=")
        if flag in flags:
            found = value if equals else following
    return found


def _ollama_address(text: str) -> tuple[str | None, str | None]:
    text = text.strip().strip("\"'")
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        port = {"http": 80, "https": 443}.get(parts.scheme) if parts.port is None else parts.port
    except ValueError:
        return None, None
    return parts.hostname, None if port is None else str(port)


def _particular(host: str | None) -> str | None:
    try:
        address = ipaddress.ip_address((host or "").partition("%")[0])
    except ValueError:
        return None
    return None if address.is_unspecified or str(address) in ("127.0.0.1", "::1") else str(address)
