"""A web UI keeps its port open whether or not a model has loaded."""

import msgspec

from parsers.events import Stage
from parsers.lifecycle.machine import Lifecycle


class WebUi(msgspec.Struct, omit_defaults=True):
    """It is ready when a model has loaded and a port is open, in either order."""

    loaded: bool = False
    loading_model: bool = False
    # The lines that said a port is open. Without a banner, a repeat is the sign of a new start.
    ports: list[str] = []

    def start(self, time: float | None, lifecycle: Lifecycle) -> None:
        self.loaded, self.loading_model, self.ports = False, False, []
        lifecycle.banner("start", time)

    def begin_load(self, time: float | None, lifecycle: Lifecycle) -> None:
        if lifecycle.phase in ("unknown", "stopping"):
            self.start(time, lifecycle)
        self.loaded, self.loading_model = False, True
        lifecycle.load(time)

    def end_load(self, time: float | None, lifecycle: Lifecycle) -> None:
        self.loaded, self.loading_model = True, False
        self._settle(time, lifecycle)

    def port_open(self, name: str, time: float | None, lifecycle: Lifecycle) -> None:
        if name in self.ports:
            loaded, loading_model = self.loaded, self.loading_model
            self.start(time, lifecycle)
            self.loaded, self.loading_model = loaded, loading_model
        self.ports.append(name)
        if lifecycle.is_starting:
            self._settle(time, lifecycle)
        lifecycle.listening()

    def served(self, lifecycle: Lifecycle) -> None:
        """A request succeeded."""
        if lifecycle.is_starting:
            self.loaded, self.loading_model = True, False
            self.ports = self.ports or ["implied"]
        lifecycle.served()

    def _settle(self, time: float | None, lifecycle: Lifecycle) -> None:
        if self.loaded and self.ports:
            lifecycle.ready(time)
        else:
            stage = "serve" if self.loaded else "weights" if self.loading_model else "no_model"
            lifecycle.stage(Stage(stage, time))
