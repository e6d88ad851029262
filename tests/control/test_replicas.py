"""Two real servers on one PostgreSQL."""

import itertools
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import requests
from aiohttp import web
from msgspec.structs import replace
from sqlalchemy import make_url

from agent.schema.problems import Incident
from agent.schema.status import (
    Requests,
)
from tests.control.reports import OOM, post_of, report, serving
from tests.support.programs import (
    ADMIN_TOKEN,
    PATIENCE,
    TOKEN,
    bearer,
    free_port,
    http,
    outside_program,
    wait_for,
)

WORKERS, MAX_REPORTS = 8, 5000


@pytest.mark.slow
def test_one_of_two_is_killed_under_load(programs, servers, postgres):
    notices, stop, recovered = [], threading.Event(), threading.Event()

    async def receive(request):
        notices.append(await request.json())
        return web.Response()

    options = ("--db", postgres.new_database(), "--webhook", servers.scripted(receive))
    doomed, survivor = (
        programs.server(*options, "--alert-wait", 0.5, "--rate-limit", 1e6) for _ in range(2)
    )
    urls, accepted = [doomed.url, survivor.url], [0] * WORKERS

    def view(index):
        """As a sidecar behind a load balancer: it sends each report until it is taken."""
        turns = itertools.cycle(urls[:: 1 if index % 2 else -1])
        while not stop.is_set() and accepted[index] < MAX_REPORTS:
            number = accepted[index] + 1
            status = OOM if index < 4 and not recovered.is_set() else serving()
            status = replace(status, requests=Requests(finished=number))
            incidents = [Incident("timeout", number=number)]
            body = post_of(
                report(number, worker=f"worker-{index}", status=status, incidents=incidents)
            )
            try:
                reply = http.post(
                    f"{next(turns)}/api/v1/reports",
                    json=body,
                    headers=bearer(TOKEN),
                    timeout=PATIENCE,
                )
            except requests.RequestException:
                continue
            accepted[index] += reply.json()["accepted"]

    def told(status):
        return sorted(
            name
            for each in notices
            if each["status"] == status
            for group in each["groups"]
            for name in group["workers"]
        )

    failing = [f"worker-{index}" for index in range(4)]
    with ThreadPoolExecutor(WORKERS) as pool:
        try:
            views = [pool.submit(view, index) for index in range(WORKERS)]
            wait_for(lambda: len(told("firing")) >= 4)
            # Past the instant between a webhook's answer and its record, where a kill would repeat it.
            for action in (doomed.kill, recovered.set):
                enough = min(accepted) + 20
                wait_for(lambda enough=enough: min(accepted) >= enough)
                action()
            wait_for(lambda: len(told("resolved")) >= 4)
        finally:
            stop.set()
    assert [each.result() for each in views] == [None] * WORKERS
    assert told("firing") == told("resolved") == failing
    for index, count in enumerate(accepted):
        path = f"/api/v1/workers/worker-{index}"
        assert survivor.get(path).json()["status"]["requests"]["finished"] == count
        assert len(survivor.get(f"{path}/incidents?limit=10000").json()["incidents"]) == count


def test_replicas_share_tokens_sessions_and_revocations(programs, postgres):
    database = postgres.new_database()
    one, other = (programs.server("--db", database, env={}) for _ in range(2))
    admin = bearer(one.generated_admin_token)
    assert admin == bearer(other.generated_admin_token) != bearer(ADMIN_TOKEN)
    cookies = requests.get(
        f"{one.url}/?token={one.generated_admin_token}", proxies={"http": ""}
    ).cookies
    assert requests.get(other.url, cookies=cookies, proxies={"http": ""}).status_code == 200
    issued = http.post(f"{one.url}/api/v1/tokens", json={"worker": "worker"}, headers=admin).json()

    def post():
        body, headers = post_of(report()), bearer(issued["token"])
        return http.post(f"{other.url}/api/v1/reports", json=body, headers=headers).status_code

    assert post() == 200
    http.delete(f"{one.url}/api/v1/tokens/{issued['id']}", headers=admin)
    assert post() == 401


@pytest.mark.slow
def test_two_replicas_behind_pgbouncer_in_transaction_mode(programs, postgres):
    program = outside_program("pgbouncer", "PGBOUNCER", "apt-get install pgbouncer")
    direct, port = make_url(postgres.new_database()), free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".ini") as config:
        config.write(
            f"[databases]\npooled = host=127.0.0.1 port={direct.port} dbname={direct.database} user=tester\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        config.flush()
        Path(config.name).chmod(0o644)
        as_user = ("-u", "nobody") if os.geteuid() == 0 else ()  # it refuses to run as root
        programs.start(program, *as_user, config.name).says("listening on")
    pooled = f"postgresql://tester@127.0.0.1:{port}/pooled"
    replicas = [programs.server("--db", pooled) for _ in range(2)]
    statuses = []
    for sequence in range(1, 41):
        for server in replicas:
            body = post_of(report(sequence))
            posted = http.post(f"{server.url}/api/v1/reports", json=body, headers=bearer(TOKEN))
            statuses += (posted.status_code, server.get("/api/v1/workers").status_code)
    assert set(statuses) == {200}
    # No setting of ours is left in a session for the pool's next client.
    with psycopg.connect(pooled) as connection:
        assert connection.execute("SHOW idle_in_transaction_session_timeout").fetchone() == ("0",)
