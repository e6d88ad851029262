"""`enginewatch plan`"""

from pathlib import Path
from typing import Annotated, Any

import typer

from agent.cli.options import common as options


def _positive(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, callback=options.positive)


def plan(
    result: Annotated[
        Path,
        typer.Argument(
            metavar="RESULT.json",
            readable=False,
            help="The output of calibrate --json or status --json.",
        ),
    ],
    input_tokens: Annotated[int, _positive("N", "The mean prompt length in tokens.")],
    output_tokens: Annotated[int, _positive("N", "The mean reply length in tokens.")],
    rate: Annotated[float, _positive("R", "Requests per second, for all workers together.")],
    cache_hit_ratio: Annotated[
        float,
        typer.Option(
            metavar="R",
            max=1,
            callback=options.not_negative,
            help="The share of prompt tokens that come from the prefix cache.",
        ),
    ] = 0.0,
    slo_ttft: Annotated[
        float | None, _positive("SECONDS", "Limit on the p95 time to first token.")
    ] = None,
    slo_tpot: Annotated[
        float | None, _positive("SECONDS", "Limit on the p95 time per output token.")
    ] = None,
    slo_e2e: Annotated[
        float | None, _positive("SECONDS", "Limit on the p95 end-to-end latency.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Estimate how many workers a workload needs.

    Example: enginewatch plan calibration.json --input-tokens 2000 --output-tokens 200 --rate 30
    """
    from agent.cli.actions import plan as action
    from agent.schema.capacity import Mix, Slo

    mix = Mix(input_tokens, output_tokens, cache_hit_ratio * input_tokens)
    action.run(result, mix, rate, Slo(slo_ttft, slo_tpot, slo_e2e), as_json=json)
