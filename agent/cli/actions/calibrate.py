"""Runs one calibration by hand and prints its result."""

import logging
import time

from agent import secrets
from agent.cli.actions.interruptible import run_interruptibly
from agent.cli.views import output
from agent.cli.views.load_tests import print_calibration
from agent.engines.client import TIMEOUT, EngineClient
from agent.errors import CommandError
from agent.loadtest.calibrate.plan import Options, Plan, shortfall
from agent.loadtest.calibrate.run import calibrate
from agent.render.units import number
from agent.schema.calibration import Run

logger = logging.getLogger(__name__)


def run(url: str, backend: str | None, options: Options, *, as_json: bool) -> None:
    began, api_key = time.monotonic(), secrets.read_api_key()
    client = EngineClient(url, api_key, min(TIMEOUT, options.budget))
    plan = Plan(url, api_key, client.describe(backend, options.model), options)
    options.budget -= time.monotonic() - began
    result = run_interruptibly(calibrate(plan, measured=_log_level))
    if as_json:
        output.print_json(result)
    else:
        print_calibration(result)
    if problem := result.error or shortfall(result, options):
        raise CommandError(problem)


def _log_level(run: Run) -> None:
    logger.info("At concurrency %s: %s %s.", run.concurrency, number(run.throughput), run.unit)
