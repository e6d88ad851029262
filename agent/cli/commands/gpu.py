"""`enginewatch gpu`"""

import logging
from typing import Annotated

import typer

from agent.cli.options import common as options
from agent.errors import CommandError, UsageError

logger = logging.getLogger(__name__)


def gpu(
    probe: Annotated[
        bool,
        typer.Option(
            "--probe",
            help="Measure the speed of each GPU with PyTorch. Without a GPU, measure the CPU.",
        ),
    ] = False,
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="UUID", help="Select a GPU by its UUID or a prefix of it. Repeatable."
        ),
    ] = None,
    pid: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Show which GPUs the process with this id uses."),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive,
            help="Time limit for the probe of one GPU.",
        ),
    ] = 120.0,
    json: options.Json = False,
) -> None:
    """List this machine's GPUs, and optionally measure their speed.

    Example: enginewatch gpu --probe --device GPU-8f6a
    """
    import psutil

    from agent.cli.views import output
    from agent.cli.views.gpus import print_gpus, print_probes
    from agent.host.engine_usage import EngineUsage
    from agent.host.gpus import probe as probing
    from agent.host.gpus.vendors import open_driver
    from agent.host.gpus.visibility import named

    driver = open_driver()
    gpus = driver.read()
    if pid is not None:
        if not psutil.pid_exists(pid):
            raise UsageError(f"There is no process {pid}. Check --pid.")
        usage = EngineUsage(psutil.Process(pid))
        usage.read()
        usage.mark_used(gpus or [], driver)
    if device:
        chosen = [named(each if each[3:4] == "-" else f"GPU-{each}", gpus or []) for each in device]
        for prefix, found in zip(device, chosen, strict=True):
            if len(found) != 1:
                raise UsageError(
                    f"The prefix in --device {prefix} matches {len(found)} GPUs. "
                    "Run 'enginewatch gpu' to list their UUIDs."
                )
        gpus = [found[0] for found in chosen]
    note = None if gpus else f"No GPU is visible: {driver.problem or 'the driver lists none'}."
    if note:
        logger.warning("%s%s", note, " Probing the CPU instead." * probe)
    probes = probing.probe(gpus or [], timeout) if probe else None
    if json:
        output.print_json({"gpus": gpus, "note": note, "probes": probes})
    else:
        print_gpus(gpus or [])
        print_probes(probes or [])
    if failed := next((each for each in probes or () if each.error), None):
        raise CommandError(f"Device {failed.device}: {failed.error}")
