import jsonschema
import openapi_spec_validator

from agent.control.app import make_app
from agent.control.context import ServerSettings
from agent.schema.problems import Incident
from tests.control.reports import OOM, post_of, report, serving
from tests.support.programs import ADMIN_TOKEN, TOKEN, wait_for


def test_the_document_is_valid_and_has_exactly_the_routes(api):
    document = api.get("/api/v1/openapi.json").json()
    openapi_spec_validator.validate(document)
    routes = make_app(api.database, ServerSettings()).router.routes()
    served = {(route.resource.canonical, route.method.lower()) for route in routes}
    documented = {(path, method) for path, item in document["paths"].items() for method in item}
    assert {
        each for each in served if each[0].startswith("/api/") and each[1] != "head"
    } == documented


def test_every_operation_takes_and_answers_as_documented(start_api, monkeypatch):
    monkeypatch.setattr("agent.control.api.inbox.MANY_POSTS", 1)
    api = start_api()
    document = api.get("/api/v1/openapi.json").json()

    def check(value, described):
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": document["components"]})

    failed = report(worker="down", status=OOM, incidents=[Incident("oom", number=1)])
    bodies = {
        "/reports": post_of(
            report(status=serving(9, advertise_url="http://a", engine_url="http://a:8000"))
        ),
        "/changes": {
            "worker": "worker",
            "epoch": "first",
            "sequence": 2,
            "time": 1,
            "base": 1,
            "status": {"load": {"running": 1}, "recent": None, "last_minute": None},
        },
        "/tokens": {"worker": "worker"},
        "/silences": {"match": "*", "seconds": 9},
        "/calibration": {"paused": True},
    }
    ids = {"workers": "worker"}
    queries = {"/rollout": "?baseline=worker&candidate=down"}
    api.post(failed)
    wait_for(lambda: api.get("/api/v1/alerts").json()["alerts"])
    for full_path, item in document["paths"].items():
        path = full_path.removeprefix("/api/v1")
        for method in sorted(item, reverse=True):  # what is posted is then listed
            operation, collection = item[method], path.split("/")[1]
            if body := "requestBody" in operation and bodies[path]:
                check(body, operation["requestBody"])
            concrete = path.format(id=ids.get(collection)) + queries.get(path, "")
            check(api.send(method, concrete, token="").json(), operation["responses"]["default"])
            token = TOKEN if path in ("/reports", "/changes") else ADMIN_TOKEN
            reply = api.send(method, concrete, body, token)
            described = operation["responses"][str(reply.status_code)]
            if reply.headers.get("Content-Type", "").startswith("text/plain"):
                assert "text/plain" in described["content"]
            elif reply.status_code == 200:
                check(reply.json(), described)
            if method == "post" and collection in ("tokens", "silences"):
                ids[collection] = reply.json()["id"]
