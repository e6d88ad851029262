"""`enginewatch calibrate`"""

from agent.cli import options
from agent.cli.config import Config
from agent.core.calibration import Run
from agent.core.errors import CommandError
from agent.core.wording import number


def calibrate(
    engine_url: options.EngineApi,
    backend: options.AnyBackend = "auto",
    json: options.Json = False,
    config: Config = None,
    model: options.Model = None,
    input_tokens: options.InputTokens = None,
    output_tokens: options.OutputTokens = None,
    seed: options.Seed = 0,
    slo_ttft: options.SloTtft = None,
    slo_tpot: options.SloTpot = None,
    budget: options.Budget = 90.0,
    max_concurrency: options.MaxConcurrency = None,
    expect_tokens_per_second: options.ExpectTokensPerSecond = None,
) -> None:
    """Find the highest load that an idle engine holds within latency limits.

    Example: enginewatch calibrate --engine-url http://127.0.0.1:8000 --slo-ttft 0.5
    """
    import time

    from agent.calibration.calibrate import calibrate
    from agent.calibration.plan import Options, Plan, shortfall
    from agent.cli import output, secrets
    from agent.cli.interruptible import run_interruptibly
    from agent.cli.load_view import print_calibration
    from agent.engines.client import TIMEOUT, EngineClient

    wanted = Options(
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
    named = options.named_backend(backend, also=("openai",))
    api_key = secrets.read_secret(secrets.ENGINE_API_KEY)
    began = time.monotonic()
    engine = EngineClient(engine_url, api_key, min(TIMEOUT, budget)).describe(named, model)
    wanted.budget -= time.monotonic() - began

    def measured(run: Run) -> None:
        output.say(f"concurrency {run.concurrency}: {number(run.throughput)} {run.unit}")

    plan = Plan(engine_url, api_key, engine, wanted)
    result = run_interruptibly(calibrate(plan, measured=measured))
    if json:
        output.print_json(result)
    else:
        print_calibration(result)
    if problem := result.error or shortfall(result, wanted):
        raise CommandError(f"{problem}.")
