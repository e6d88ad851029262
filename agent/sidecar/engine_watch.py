"""Decides when to probe the engine, and what a probe means beside its log."""

from agent.core.exits import diagnose_exit
from agent.core.fold import Fold
from agent.sidecar.prober import Finding, Prober, Target
from agent.sidecar.settings import Settings
from parsers.events import Described, Ready
from parsers.redact import redact


class EngineWatch:
    def __init__(self, settings: Settings, prober: Prober) -> None:
        self._settings, self._prober = settings, prober
        self.target: Target | None = None
        # The latest about the present target.
        self.finding: Finding | None = None

    @property
    def pending(self) -> bool:
        return self.target is not None and self.finding is None

    def update(self, fold: Fold, finding: Finding | None) -> None:
        """`finding` must be older than the last read, so that a stop line has been seen first."""
        if finding is not None and finding.target == self._choose(fold):
            self._apply(fold, finding)
        self.target = self._choose(fold)
        self.finding = finding if finding and finding.target == self.target else None
        self._prober.aim(self.target)

    def _choose(self, fold: Fold) -> Target | None:
        url, life = self._settings.engine_url, fold.life
        if url is None and life.port:
            url = f"http://127.0.0.1:{life.port}"
        if url is None or url == "none" or fold.backend is None:
            return None
        worth_asking = (
            fold.phase in ("ready", "unknown")
            # Any earlier, an answer would be from another process that holds the port.
            or life.timeline.startup.stage == "serve"
            or self._presumed_dead(fold)
        )
        return (
            Target(url, fold.backend, fold.starts, fold.phase == "ready") if worth_asking else None
        )

    def _presumed_dead(self, fold: Fold) -> bool:
        """Failed on a probe's word alone, which a later probe may take back."""
        fault = fold.faults.current
        is_unlogged = fold.phase == "failed" and fault is not None and fault.key is None
        return is_unlogged and not self._settings.supervised

    def _apply(self, fold: Fold, finding: Finding) -> None:
        # The parent of a supervised engine logs its exit, with the status.
        if finding.process_ended and fold.phase == "ready" and not self._settings.supervised:
            fold.exited(diagnose_exit(None), requested=False, succeeded=False)
        elif finding.problem is None and (engine := finding.description):
            if fold.phase != "ready":  # a quiet log level hides the ready line
                fold.apply(Ready(implied=True))
            model = fold.life.model or (engine.model and redact(engine.model))
            fold.apply(Described(model=model, version=fold.life.version or engine.version))
