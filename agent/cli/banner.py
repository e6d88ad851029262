"""Tells how to sign in to the control server, and how to add a worker.

A token is shown only on a terminal. Any other standard error is a log, which others can read.
"""

import logging
import shlex
import sys
import tempfile
from pathlib import Path

from agent import secrets
from agent.cli.resources import default_state_dir

# These lines are printed at every log level.
logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)


def show_sign_in(url: str, generated_token: str | None, database: Path | None) -> None:
    """Say where to sign in. `generated_token` is None for a user's token, which is never shown."""
    if generated_token is None:
        logger.info("Serving the dashboard at %s/ (sign in with %s)", url, secrets.ADMIN_TOKEN)
    elif sys.stderr.isatty():
        logger.info("Serving the dashboard at %s/?token=%s", url, generated_token)
    else:
        place = _store(generated_token, "admin", database) or "the database's table own_tokens"
        logger.info("Serving the dashboard at %s/ (sign in with the token in %s)", url, place)


def show_join_line(url: str, generated_token: str | None, database: Path | None) -> None:
    setting = f"{secrets.TOKEN}=..."
    if generated_token and sys.stderr.isatty():
        setting = f"{secrets.TOKEN}={generated_token}"
    elif generated_token and (file := _store(generated_token, "report", database)):
        setting = f"{secrets.TOKEN}_FILE={shlex.quote(str(file))}"
    logger.info(
        "Add a worker with: %s enginewatch run --log ENGINE.log --control-url %s", setting, url
    )


def _store(token: str, role: str, database: Path | None) -> Path | None:
    """Writes the token to a file that only this user can read. None if that is not possible."""
    beside = database or default_state_dir("") / "server"
    path = beside.with_name(f"{beside.name}.{role}-token").absolute()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(f"{token}\n")
        Path(draft.name).replace(path)
    except OSError:
        return None
    return path
