"""The `calibrate` command."""

import logging
import time
from typing import Annotated

from rich.text import Text

from agent import secrets
from agent.analysis.capacity.advice import calibration_advice
from agent.cli.interruptible import run_interruptibly
from agent.cli.views import output
from agent.cli.views.load_tests import print_calibration
from agent.cli.views.terminal import console
from agent.engines.client import TIMEOUT, EngineClient
from agent.errors import CommandError
from agent.loadtest.calibrate import run as calibration
from agent.loadtest.calibrate.plan import Options, Plan, shortfall
from agent.options import Backend, CaFile, Group, Json, Option, engine_api
from agent.render.units import number
from agent.schema.calibration import Run

logger = logging.getLogger(__name__)


def calibrate(
    options: Annotated[Options, Group("Load test")],
    engine_url: Annotated[str, Option("The engine's address.", "URL", engine_api)],
    backend: Backend = None,
    ca_file: CaFile = None,
    json: Json = False,
) -> None:
    """Example: enginewatch calibrate --engine-url http://127.0.0.1:8000 --slo-ttft 0.5"""
    began = time.monotonic()
    api_key = secrets.read_api_key()
    client = EngineClient(engine_url, api_key, min(TIMEOUT, options.budget))
    plan = Plan(engine_url, api_key, client.describe(backend, options.model), options)
    options.budget -= time.monotonic() - began
    result = run_interruptibly(calibration.calibrate(plan, measured=_log_run))
    result.advice = calibration_advice(result)
    if json:
        output.print_json(result)
    else:
        print_calibration(result)
        for advice in result.advice:
            console().print(Text.assemble(("Advice: ", "bold"), advice))
    if problem := result.error or shortfall(result, options):
        raise CommandError(problem)


def _log_run(run: Run) -> None:
    logger.info("At concurrency %s: %s %s.", run.concurrency, number(run.throughput), run.unit)
