"""`enginewatch calibrate`"""

from typing import TYPE_CHECKING

from agent.cli import options
from agent.cli.config import Config
from agent.cli.groups import with_options
from agent.core.calibration import Run
from agent.core.errors import CommandError
from agent.core.wording import number

if TYPE_CHECKING:
    from agent.calibration.plan import Options


def read_calibration(
    model: options.Model = None,
    input_tokens: options.InputTokens = None,
    output_tokens: options.OutputTokens = None,
    seed: options.Seed = 0,
    slo_ttft: options.SloTtft = None,
    slo_tpot: options.SloTpot = None,
    budget: options.Budget = 90.0,
    max_concurrency: options.MaxConcurrency = None,
    expect_tokens_per_second: options.ExpectTokensPerSecond = None,
) -> "Options":
    from agent.calibration.plan import Options

    return Options(
        model=model,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        seed=seed,
        slo_ttft=slo_ttft,
        slo_tpot=slo_tpot,
        budget=budget,
        max_concurrency=max_concurrency,
        expect_tokens_per_second=expect_tokens_per_second,
    )


@with_options(read_calibration)
def calibrate(
    wanted: "Options",
    engine_url: options.EngineApi,
    backend: options.AnyBackend = "auto",
    json: options.Json = False,
    config: Config = None,
) -> None:
    """Find the highest load that an idle engine holds within latency limits.

    Example: enginewatch calibrate --engine-url http://127.0.0.1:8000 --slo-ttft 0.5
    """
    import time

    from agent.calibration.calibrate import calibrate
    from agent.calibration.plan import Plan, shortfall
    from agent.cli import output, secrets
    from agent.cli.interruptible import run_interruptibly
    from agent.cli.load_view import print_calibration
    from agent.engines.client import TIMEOUT, EngineClient

    began, named = time.monotonic(), options.named_backend(backend, also=("openai",))
    api_key = secrets.read_secret(secrets.ENGINE_API_KEY)
    client = EngineClient(engine_url, api_key, min(TIMEOUT, wanted.budget))
    plan = Plan(engine_url, api_key, client.describe(named, wanted.model), wanted)
    wanted.budget -= time.monotonic() - began

    def measured(run: Run) -> None:
        output.say(f"concurrency {run.concurrency}: {number(run.throughput)} {run.unit}")

    result = run_interruptibly(calibrate(plan, measured=measured))
    if json:
        output.print_json(result)
    else:
        print_calibration(result)
    if problem := result.error or shortfall(result, wanted):
        raise CommandError(f"{problem}.")
