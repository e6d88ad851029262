"""Secrets come from the environment or a file. A flag would show in `ps`."""

import os
import re
from pathlib import Path

from agent.engines.api_key import ApiKey
from agent.errors import UsageError
from agent.tail.text import read_text

_MAX_SIZE = 64 * 1024
TOKEN = "ENGINEWATCH_TOKEN"
ADMIN_TOKEN = "ENGINEWATCH_ADMIN_TOKEN"
READ_TOKEN = "ENGINEWATCH_READ_TOKEN"
ENGINE_API_KEY = "ENGINEWATCH_ENGINE_API_KEY"
MASTER_TOKEN = "MASTER_TOKEN"


def read_api_key() -> ApiKey | None:
    """Return the engine's key, for an address that the user gave."""
    value = read_secret(ENGINE_API_KEY)
    return ApiKey(value) if value else None


def read_secret(name: str) -> str | None:
    """Return the value of the variable `name`, or of the file that `name`_FILE names."""
    value = os.environ.get(name, "").strip()
    source = name
    if not value and (file := os.environ.get(f"{name}_FILE")):
        source = f"{name}_FILE ({file})"
        try:
            value = read_text(Path(file), _MAX_SIZE).strip()
        except UsageError as error:
            raise UsageError(f"{name}_FILE: {error}") from error
        if not value:
            raise UsageError(f"{source} is empty. Put the secret in it.")
    # An HTTP library's own complaint about such a header would quote the secret.
    if not re.fullmatch(r"[ -~]*", value):
        raise UsageError(f"{source} must be one line of printable ASCII.")
    return value or None
