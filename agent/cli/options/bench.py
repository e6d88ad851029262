"""The options of `bench`, in groups, and the checks on them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar

import typer

from agent.cli.options import common as options
from agent.cli.options.groups import with_options
from agent.errors import UsageError
from agent.net.addresses import parse_address

if TYPE_CHECKING:
    from agent.loadtest.bench.plan import BenchOptions
    from agent.loadtest.generator.target import Target

_Number = TypeVar("_Number", int, float)
_MAX_LISTED = 100_000


def _in(panel: str) -> Callable[..., Any]:
    def option(metavar: str, text: str, **more: Any) -> Any:
        return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, **more)

    return option


def _flag(panel: str, names: str, text: str) -> Any:
    return typer.Option(names, help=text, rich_help_panel=panel)


_load, _workload, _request, _output = map(_in, ("Load", "Workload", "Requests", "Output"))
_ABOVE_ZERO = {"callback": options.positive}
_FROM_ZERO = {"callback": options.not_negative}


class Files(NamedTuple):
    csv: Path | None
    html: Path | None
    dump: Path | None
    engine_metrics: Path | None


class BenchRequest(NamedTuple):
    target: "Target"
    options: "BenchOptions"
    files: Files


def _read_target(
    engine_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            callback=options.engine_api,
            help="The engine's address. It is required, except with --dry-run.",
        ),
    ] = None,
    backend: options.AnyBackend = "auto",
    model: options.Model = None,
    turns: Annotated[
        int, _load("N", "Each client holds conversations of this many turns.", **_ABOVE_ZERO)
    ] = 1,
    api: Annotated[
        Literal["completions", "chat", "native", "grpc", "embeddings"] | None,
        _request("NAME", "The API to use: completions, chat, native, grpc or embeddings."),
    ] = None,
    grpc_address: Annotated[
        list[str] | None,
        _request("HOST:PORT", "An RTP-LLM replica. Repeatable. Default: the engine's port plus 1."),
    ] = None,
    stream: Annotated[bool, _flag("Requests", "--stream/--no-stream", "Stream replies.")] = True,
    temperature: Annotated[
        float, _request("T", "The sampling temperature. 0 is greedy.", **_FROM_ZERO)
    ] = 0.0,
    top_p: Annotated[
        float | None, _request("P", "The top-p sampling threshold.", max=1, **_ABOVE_ZERO)
    ] = None,
    ignore_eos: Annotated[
        bool, _flag("Requests", "--ignore-eos/--no-ignore-eos", "Ask for replies of full length.")
    ] = True,
    image_size: Annotated[
        str, _request("WxH", "The image size, for Stable Diffusion web UI.")
    ] = "512x512",
    steps: Annotated[
        int, _request("N", "Sampling steps, for Stable Diffusion web UI.", **_ABOVE_ZERO)
    ] = 20,
    timeout: Annotated[
        float, _request("SECONDS", "The time limit for one request.", **_ABOVE_ZERO)
    ] = 600.0,
    tokenizer: Annotated[
        str | None,
        _request("NAME", "A tokenizer file or model name, used if the engine counts no tokens."),
    ] = None,
) -> "Target":
    from agent import secrets
    from agent.engines.dialect import Description
    from agent.engines.generation import Sampling
    from agent.loadtest.generator.target import Target
    from agent.schema.calibration import Image

    _refuse(
        {
            "--grpc-address needs --api grpc.": grpc_address and api != "grpc",
            "--api grpc carries no text, so it cannot use --turns.": api == "grpc" and turns > 1,
        }
    )
    sides = _listed("--image-size", image_size.lower().replace("x", ","), int)
    return Target(
        url=engine_url or "",
        api_key=secrets.read_api_key(),
        engine=Description(backend=options.named_backend(backend, ("openai",)) or "", model=model),
        api=api,
        grpc_addresses=[
            str(parse_address(address, "--grpc-address"))
            for given in grpc_address or ()
            for address in given.split(",")
        ],
        sampling=Sampling(
            stream=stream,
            temperature=temperature,
            top_p=top_p,
            ignore_eos=ignore_eos,
            image=Image(sides[0], sides[-1], steps),
        ),
        timeout=timeout,
        turns=turns,
        tokenizer=tokenizer,
    )


@with_options(_read_target)
def _read_load(
    target: "Target",
    concurrency: Annotated[
        str | None, _load("N,...", "Requests to keep open. Each value is one run. Default: 1.")
    ] = None,
    rate: Annotated[
        str | None, _load("R,...", "Requests per second, as Poisson arrivals. inf is one burst.")
    ] = None,
    trace: Annotated[
        Path | None, _load("FILE", "Replay an Azure, BurstGPT or Mooncake trace.", readable=False)
    ] = None,
    time_scale: Annotated[
        str | None, _load("X,...", "Multiply a trace's times by this. 0.5 is twice as fast.")
    ] = None,
    requests: Annotated[
        int | None, _load("N", "Requests to measure in each run.", **_ABOVE_ZERO)
    ] = None,
    warmup: Annotated[
        int | None,
        _load("N", "Warm-up requests. Default: twice the concurrency, or 8.", **_FROM_ZERO),
    ] = None,
    gpus: Annotated[
        int | None, _load("N", "The engine's number of GPUs. Adds rates per GPU.", **_ABOVE_ZERO)
    ] = None,
    per_gpu: Annotated[
        bool, _flag("Load", "--per-gpu", "Multiply the load and --requests by --gpus.")
    ] = False,
    processes: Annotated[
        int | None,
        _load("N", "Processes that send the load. Default: as many as needed.", min=1, max=256),
    ] = None,
    dataset: Annotated[
        Path | None,
        _workload("FILE", "Take prompts from ShareGPT, JSON lines or text.", readable=False),
    ] = None,
    input_stddev: Annotated[
        float, _workload("N", "The standard deviation of --input-tokens.", **_FROM_ZERO)
    ] = 0.0,
    output_stddev: Annotated[
        float, _workload("N", "The standard deviation of --output-tokens.", **_FROM_ZERO)
    ] = 0.0,
    prefix_groups: Annotated[
        int, _workload("N", "Start each prompt with one of N shared prefixes.", **_FROM_ZERO)
    ] = 0,
    prefix_tokens: Annotated[
        int | None,
        _workload("N", "The length of a shared prefix. Default: half the prompt.", **_ABOVE_ZERO),
    ] = None,
    nonce: Annotated[
        bool,
        _flag(
            "Workload",
            "--nonce/--no-nonce",
            "Start a dataset's prompts with a random number, so that no prefix cache helps.",
        ),
    ] = True,
    profile: Annotated[
        bool, _flag("Requests", "--profile", "Run the engine's profiler around the measured part.")
    ] = False,
    input_tokens: options.InputTokens = None,
    output_tokens: options.OutputTokens = None,
    seed: options.Seed = 0,
    slo_ttft: options.SloTtft = None,
    slo_tpot: options.SloTpot = None,
    min_goodput_ratio: Annotated[
        float | None,
        _output(
            "R",
            "Exit with status 1 if a smaller share of a run's requests succeeds within the limits.",
            max=1,
            **_FROM_ZERO,
        ),
    ] = None,
) -> tuple["Target", "BenchOptions"]:
    from agent.loadtest.bench.plan import BenchOptions
    from agent.loadtest.generator.results import Level
    from agent.schema.capacity import Slo

    _refuse(
        {
            "Give only one of --concurrency, --rate and --trace.": (
                sum(each is not None for each in (concurrency, rate, trace)) > 1
            ),
            "Give only one of --trace, --dataset and --prefix-groups.": (
                sum(map(bool, (trace, dataset, prefix_groups))) > 1
            ),
            "--time-scale needs --trace.": time_scale and not trace,
            "--turns needs --concurrency.": target.turns > 1 and (rate or trace),
            "--prefix-tokens needs --prefix-groups.": prefix_tokens and not prefix_groups,
            "--per-gpu needs --gpus, and cannot be used with --trace.": (
                per_gpu and (trace or not gpus)
            ),
        }
    )
    factor = gpus if per_gpu and gpus else 1
    if trace:
        levels = [Level(time_scale=x) for x in _listed("--time-scale", time_scale or "1", float)]
    elif rate is not None:
        levels = [Level(rate=factor * each) for each in _listed("--rate", rate, float)]
    else:
        listed = _listed("--concurrency", "1" if concurrency is None else concurrency, int)
        levels = [Level(concurrency=factor * each) for each in listed]
    return target, BenchOptions(
        levels=levels,
        requests=requests and factor * requests,
        warmup=warmup,
        trace=trace,
        dataset=dataset,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        input_stddev=input_stddev,
        output_stddev=output_stddev,
        prefix_groups=prefix_groups,
        prefix_tokens=prefix_tokens,
        nonces=nonce,
        seed=seed,
        limits=Slo(slo_ttft, slo_tpot),
        processes=processes,
        gpus=gpus,
        profile=profile,
        min_goodput_ratio=min_goodput_ratio,
    )


@with_options(_read_load)
def read_bench(
    load: tuple["Target", "BenchOptions"],
    csv: Annotated[
        Path | None, _output("FILE", "Write a CSV file with a row for each run.")
    ] = None,
    html: Annotated[Path | None, _output("FILE", "Write a one-file report with charts.")] = None,
    dump: Annotated[
        Path | None, _output("FILE", "Write each request's timings as JSON lines.")
    ] = None,
    engine_metrics: Annotated[
        Path | None, _output("FILE", "Save the engine's /metrics after the last run.")
    ] = None,
) -> BenchRequest:
    return BenchRequest(*load, Files(csv, html, dump, engine_metrics))


def _refuse(mistakes: dict[str, object]) -> None:
    if mistake := next((text for text, is_made in mistakes.items() if is_made), None):
        raise UsageError(mistake)


def _listed(option: str, text: str, kind: Callable[[str], _Number]) -> list[_Number]:
    try:
        values = [kind(each) for each in text.split(",")]
    except ValueError:
        values = []
    # The limit on concurrency is lower, and is checked after --per-gpu has multiplied it.
    most = math.inf if option == "--concurrency" else _MAX_LISTED
    usable = (0 < each <= most or (option, each) == ("--rate", math.inf) for each in values)
    if not (values and all(usable)):
        limit = "" if most == math.inf else f" and up to {most:,}"
        raise UsageError(
            f"{option} takes {'whole ' * (kind is int)}numbers above 0{limit}, not '{text}'."
        )
    return values
