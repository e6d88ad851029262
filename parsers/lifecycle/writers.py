"""Which of the processes that write a log may hold a client's text.

One process can load a model while another serves, so this is decided for each process. A process
is named as its lines name it, such as by its id. The name is empty if a line does not tell.
"""

import msgspec

_MAX_PROCESSES = 256


class Writers(msgspec.Struct, omit_defaults=True):
    # No request can have reached the start or the model load that is under way.
    is_new_start: bool = False
    # A process of the latest start or load may have served, and is not known to have ended.
    latest_may_serve: bool = False
    # The same for all starts and loads before it.
    earlier_may_serve: bool = False
    # The processes that have shown that they belong to the new start.
    starting: list[str] = []
    # The processes that belonged to a start whose port has opened.
    serving: list[str] = []

    def begin_start(self) -> None:
        self.earlier_may_serve |= self.latest_may_serve
        self.is_new_start = True
        self.latest_may_serve = False

    def begin_load(self, *, is_alone: bool) -> None:
        """A running server starts a process for a model, perhaps beside others that serve."""
        self.begin_start()
        self.earlier_may_serve = not is_alone

    def add_starting(self, process: str) -> None:
        """Notes a process that has printed a line which only a new process prints."""
        if not (process and self.is_new_start) or process in self.starting:
            return
        self.starting = [*self.starting[-_MAX_PROCESSES:], process]
        if process in self.serving:  # the id has been given to a new process
            self.serving.remove(process)

    def open_port(self) -> None:
        if self.starting:
            self.serving = [*self.serving, *self.starting][-_MAX_PROCESSES:]
            self.starting = []
        self.is_new_start = False
        self.latest_may_serve = True

    def end_latest(self) -> None:
        self.latest_may_serve = False

    def end_all(self) -> None:
        self.latest_may_serve = False
        self.earlier_may_serve = False
        self.serving = []

    def has_no_request(self, process: str) -> bool:
        """Whether it is certain that no request has reached the writer of a line."""
        if process in self.starting:
            return True
        return self.is_new_start and not self.earlier_may_serve and process not in self.serving
