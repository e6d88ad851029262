"""Errors that are shown to the user as one line, without a traceback."""


class CommandError(Exception):
    """The command could not do its job."""

    exit_status = 1


class UsageError(CommandError):
    """Wrong usage or unreadable input."""

    exit_status = 2


def missing_extra(what: str, extra: str) -> CommandError:
    return CommandError(
        f"{what} needs the '{extra}' extra. "
        f"In enginewatch's source folder, run: pip install '.[{extra}]'"
    )
