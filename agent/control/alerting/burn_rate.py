"""Finds the models that spend their error budget fast, both over the last hour and right now.

deploy/prometheus/rules.yml has the same rule.
"""

from sqlalchemy import Connection

from agent.control.fleet.counts import Counts
from agent.control.fleet.troubles import Trouble
from agent.control.storage import counts
from agent.render.units import number, percent

# The long window shows that it matters, and the short one that it is still going on.
_LONG_WINDOW = 3600
_SHORT_WINDOW = 300
# At this rate an hour spends 2% of the budget of 30 days.
_BURN_RATE = 14.4
# With a low objective, that rate would need more bad requests than there are requests.
_HIGHEST_THRESHOLD = 0.9
# With little traffic, fewer than this are outliers.
_MIN_BAD_REQUESTS = 5


def burning(connection: Connection, objective: float, now: float) -> dict[str, Trouble]:
    """Return the trouble of each such model."""
    threshold = min(_BURN_RATE * (1 - objective), _HIGHEST_THRESHOLD)

    def is_burning(window: Counts) -> bool:
        return window.bad > threshold * window.requests > 0

    short = counts.sums_since(connection, now - _SHORT_WINDOW)
    suspects = [model for model, window in short.items() if model and is_burning(window)]
    long = counts.sums_since(connection, now - _LONG_WINDOW, suspects) if suspects else {}
    return {
        model: _trouble(model, window, short[model], objective)
        for model, window in long.items()
        if is_burning(window) and round(window.bad) >= _MIN_BAD_REQUESTS
    }


def _trouble(model: str, long: Counts, short: Counts, objective: float) -> Trouble:
    share = long.bad / long.requests
    hint = "Its incidents show why requests fail. Repair those workers, or take them out."
    if short.late > short.failed:
        hint = "Its workers' findings show why requests are late. If traffic grew, add workers."
    return Trouble(
        state="high_burn_rate",
        id=f"high_burn_rate {model}",
        text=f"{percent(share)} of its requests in the last hour failed or were late, which spends "
        f"the error budget {number(share / (1 - objective))} times as fast as the objective allows",
        hint=hint,
        evidence=[
            _describe("hour", long),
            _describe("5 minutes", short),
            f"The objective is that {100 * objective:.10g}% of the requests are good.",
        ],
    )


def _describe(period: str, window: Counts) -> str:
    requests, failed, late = map(round, (window.requests, window.failed, window.late))
    return (
        f"Of {requests:,} requests in the last {period}, {failed:,} failed and {late:,} were late."
    )
