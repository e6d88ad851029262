"""RTP-LLM's HTTP API."""

from agent.core.scraped import Scrape
from agent.core.status import CurrentLoad
from agent.engines import openai
from agent.engines.dialect import (
    Description,
    Dialect,
    Json,
    Route,
    Routes,
    count_in,
    list_in,
    text_in,
)


def _worker_status(engine: Routes) -> Json | None:
    status = engine.json("/worker_status")
    return status if isinstance(status, dict) and "alive" in status else None


def _describe(engine: Routes) -> Description | None:
    status = _worker_status(engine)
    if status is None:
        return None
    return Description(
        backend="rtp-llm",
        model=text_in(openai.first_model(engine), "id"),
        context_tokens=count_in(status, "max_seq_len"),
        concurrency=count_in(status, "frontend_concurrency_limit"),
    )


def _scrape(engine: Routes) -> Scrape | None:
    status = _worker_status(engine)
    if status is None:
        return None
    # With several replicas the top level is only the first. Its own counts of requests read 0.
    replicas = list_in(status, "results") or [status]
    tasks = [
        task
        for replica in replicas
        for task in list_in(replica, "running_task_info") or list_in(replica, "running_task_list")
        if isinstance(task, dict)
    ]
    waiting = sum(task.get("is_waiting") is True for task in tasks)
    limit = count_in(status, "frontend_concurrency_limit")
    free = count_in(status, "frontend_available_concurrency")
    admitted = limit - free if limit is not None and free is not None else 0
    open_requests = max(len(tasks), admitted, count_in(status, "onflight_requests") or 0)
    total = sum(count_in(replica, "total_kv_cache") or 0 for replica in replicas)
    available = sum(count_in(replica, "available_kv_cache") or 0 for replica in replicas)
    ended = [task for replica in replicas for task in list_in(replica, "finished_task_list")]
    return Scrape(
        CurrentLoad(
            running=open_requests - waiting,
            waiting=waiting if "running_task_info" in status else None,
            kv_usage=round(1 - available / total, 4) if total else None,
        ),
        progress=(
            available,
            sum(count_in(each, "iterate_count") or 0 for each in (*replicas, *tasks)),
            max((count_in(task, "end_time_ms") or 0 for task in ended), default=0),
        ),
    )


def _chat(model: str | None, prompt: str, output_tokens: int) -> Json:
    # Older versions have no ignore_eos.
    fixed_length = {"extra_configs": {"min_new_tokens": output_tokens}}
    return openai.CHAT.body(model, prompt, output_tokens) | fixed_length


DIALECT = Dialect(
    _describe,
    (Route(openai.CHAT.path, _chat, openai.CHAT.read_event),),
    _scrape,
    unhealthy_statuses=(400,),
)
