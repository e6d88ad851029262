"""OpenTelemetry's standard variables. No error repeats a value, since it may hold a secret."""

import os
import re
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import msgspec

from agent.errors import UsageError
from agent.options import is_http_url

_PREFIX = "OTEL_EXPORTER_OTLP_"
_DEFAULT_ENDPOINT = "http://localhost:4318"
_PATH = "/v1/metrics"
# In milliseconds.
_DEFAULT_INTERVAL = 60_000
_DEFAULT_TIMEOUT = 10_000
_SHORTEST = 100
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class OtlpSettings(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    headers: dict[str, str] = {}
    # In seconds.
    interval: float
    timeout: float
    is_json: bool = True
    compresses: bool = False
    ca_file: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None
    resource: dict[str, str] = {}

    def __repr__(self) -> str:
        return "OtlpSettings(...)"

    @property
    def receiver(self) -> str:
        """The host and the port. The rest of the address can hold a key."""
        return urlsplit(self.url).netloc.rpartition("@")[2]


def read_settings(environment: Mapping[str, str]) -> OtlpSettings | None:
    """Return None if no export is asked for, or raise UsageError with the variable to correct."""
    given = {
        name: value.strip().encode(errors="replace").decode()
        for name, value in environment.items()
        if name.startswith("OTEL_") and value.strip()
    }
    if not _is_wanted(given):
        return None

    def variable(name: str) -> str:
        """One that is for metrics alone wins over the general one."""
        specific = f"{_PREFIX}METRICS_{name}"
        return specific if specific in given else _PREFIX + name

    resource = _pairs(given, "OTEL_RESOURCE_ATTRIBUTES")
    if "OTEL_SERVICE_NAME" in given:
        resource["service.name"] = given["OTEL_SERVICE_NAME"]
    return OtlpSettings(
        url=_url(given, variable("ENDPOINT")),
        headers=_headers(given, variable("HEADERS")),
        interval=_seconds(given, "OTEL_METRIC_EXPORT_INTERVAL", _DEFAULT_INTERVAL),
        timeout=_seconds(given, variable("TIMEOUT"), _DEFAULT_TIMEOUT),
        is_json=_choice(given, variable("PROTOCOL"), "http/json", "http/protobuf") == "http/json",
        compresses=_choice(given, variable("COMPRESSION"), "none", "gzip") == "gzip",
        ca_file=_file(given, variable("CERTIFICATE")),
        client_certificate=_file(given, variable("CLIENT_CERTIFICATE")),
        client_key=_file(given, variable("CLIENT_KEY")),
        resource=resource,
    )


def _is_wanted(given: Mapping[str, str]) -> bool:
    if given.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return False
    if exporters := given.get("OTEL_METRICS_EXPORTER"):
        return "otlp" in re.split(r"\s*,\s*", exporters.lower())
    return f"{_PREFIX}ENDPOINT" in given or f"{_PREFIX}METRICS_ENDPOINT" in given


def _url(given: Mapping[str, str], name: str) -> str:
    url = given.get(name, _DEFAULT_ENDPOINT)
    if not is_http_url(url) or not re.fullmatch(r"[!-~]+", url):
        raise UsageError(f"{name} must be a URL such as {_DEFAULT_ENDPOINT}.")
    if "METRICS" in name:
        return url
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/") + _PATH).geturl()


def _headers(given: Mapping[str, str], name: str) -> dict[str, str]:
    headers = _pairs(given, name)
    for key, value in headers.items():
        if not (_HEADER_NAME.fullmatch(key) and re.fullmatch(r"[ -~]*", value)):
            raise UsageError(f"{name} must hold HTTP headers in printable ASCII.")
    return headers


def _pairs(given: Mapping[str, str], name: str) -> dict[str, str]:
    pairs = {}
    for entry in filter(str.strip, given.get(name, "").split(",")):
        key, has_value, value = entry.partition("=")
        if not (has_value and key.strip()):
            raise UsageError(f"{name} must be a list such as key=value,other=value.")
        pairs[unquote(key).strip()] = unquote(value).strip()
    return pairs


def _seconds(given: Mapping[str, str], name: str, default: int) -> float:
    text = given.get(name, str(default))
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < _SHORTEST:
        raise UsageError(f"{name} must be a whole number of milliseconds, {_SHORTEST} or more.")
    return int(text) / 1000


def _choice(given: Mapping[str, str], name: str, *choices: str) -> str:
    choice = given.get(name, choices[0]).lower()
    if choice not in choices:
        raise UsageError(f"{name} must be {' or '.join(choices)}.")
    return choice


def _file(given: Mapping[str, str], name: str) -> str | None:
    if name in given and not os.path.isfile(given[name]):  # noqa: PTH113 (it never raises)
        raise UsageError(f"{name} must name a PEM file.")
    return given.get(name)
