"""The limit on open files, which each connection counts against."""

import contextlib
import resource


def allow_most_open_files() -> None:
    """Raise the soft limit, which is often 1,024, to the hard one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
