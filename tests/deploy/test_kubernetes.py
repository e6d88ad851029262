"""The manifests and the Kustomize base, as a real Kubernetes API server judges them."""

import itertools
import os
import subprocess

import pytest
import requests
import trustme
import yaml

from docs.generate import _alert_rules
from tests.deploy.containers import DEPLOY
from tests.support.programs import PATIENCE, TOKEN, bearer, free_port, outside_program, wait_for

BASE = DEPLOY / "kubernetes"
MONITORING = "monitoring.coreos.com"


class ApiServer:
    """With an etcd of its own, on loopback. There is no kubelet, so no pod ever starts."""

    def __init__(self, programs):
        etcd = outside_program("etcd", "ETCD", "install conda-forge's etcd")
        program = outside_program(
            "kube-apiserver", "KUBE_APISERVER", "install conda-forge's kubernetes-server"
        )
        folder = programs.folder
        storage, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        programs.start(
            etcd,
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={storage}",
            f"--advertise-client-urls={storage}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        key = folder / "key.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key)
        (folder / "tokens.csv").write_text(f"{TOKEN},admin,1,system:masters\n")
        port = free_port()
        server = programs.start(
            program,
            f"--etcd-servers={storage}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={key}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={folder}/tokens.csv",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=192.0.2.0/24",
        )
        self._url = f"https://127.0.0.1:{port}"
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify = str(folder / "ca.pem")
        self._session.headers.update(bearer(TOKEN))
        wait_for(
            lambda: self._session.get(f"{self._url}/readyz").ok,
            patience=3 * PATIENCE,
            explain=lambda: server.stderr[-3000:],
        )

    def create(self, document, namespace=None, *, dry_run=False):
        """Return the server's objections: its error, or else its warnings."""
        version = document["apiVersion"]
        group = f"apis/{version}" if "/" in version else f"api/{version}"
        place = f"namespaces/{namespace}/" if namespace else ""
        reply = self._session.post(
            f"{self._url}/{group}/{place}{document['kind'].lower()}s",
            params={"fieldValidation": "Strict", "dryRun": "All" if dry_run else None},
            json=document,
        )
        return reply.headers.get("Warning", "") if reply.ok else reply.text

    def objections(self, documents, namespace):
        found = (self.create(document, namespace, dry_run=True) for document in documents)
        return "\n".join(filter(None, found))

    def add_namespace(self, level):
        """It is named after its Pod Security level."""
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        metadata = {"name": level, "labels": labels}
        assert not self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        assert not self.create(account, level)

    def add_kind(self, kind):
        """The Prometheus Operator's schemas are not at hand, so any `spec` is accepted."""
        plural = f"{kind.lower()}s"
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": anything}}}
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{plural}.{MONITORING}"},
            "spec": {
                "group": MONITORING,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        assert not self.create(definition)
        wait_for(lambda: self._session.get(f"{self._url}/apis/{MONITORING}/v1/{plural}").ok)


def documents_in(*names):
    return [each for name in names for each in yaml.safe_load_all((BASE / name).read_text())]


def build(folder, *components):
    """Return what an overlay of the base with these components gives."""
    kustomize = outside_program("kustomize", "KUSTOMIZE", "install conda-forge's kustomize")
    base = os.path.relpath(BASE, folder)
    overlay = {
        "resources": [base],
        "components": [f"{base}/components/{name}" for name in components],
        "images": [{"name": "enginewatch", "newName": "team/enginewatch", "newTag": "1"}],
    }
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    done = subprocess.run([kustomize, "build", folder], capture_output=True, text=True)
    assert done.stderr == ""
    return list(yaml.safe_load_all(done.stdout))


def pods_in(documents):
    """Return each pod, and the template of each workload."""
    workloads = (each["spec"]["template"] for each in documents if "template" in each["spec"])
    return [*workloads, *(each for each in documents if each["kind"] == "Pod")]


def containers_of(pod):
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_api_server_accepts_the_manifests_at_their_pod_security_levels(programs, tmp_path):
    server = ApiServer(programs)
    for level in ("privileged", "baseline", "restricted"):
        server.add_namespace(level)
    for kind in ("PodMonitor", "PrometheusRule"):
        server.add_kind(kind)

    files = documents_in("server.yaml", "engine-pod.yaml", "daemonset.yaml")
    assert server.objections(files, "privileged") == ""
    assert server.objections(documents_in("server.yaml"), "restricted") == ""
    assert "SYS_PTRACE" in server.objections(documents_in("engine-pod.yaml"), "baseline")
    assert server.objections(build(tmp_path), "privileged") == ""
    assert server.objections(build(tmp_path, "dra"), "privileged") == ""
    assert server.objections(build(tmp_path, "baseline"), "baseline") == ""
    assert server.objections(build(tmp_path, "baseline", "dra"), "baseline") == ""

    (pod,) = documents_in("engine-pod.yaml")
    pod["spec"]["volumes"].pop()
    assert "volumeMounts[1].name: Not found" in server.objections([pod], "privileged")
    pod["spec"]["misspelt"] = True
    assert "unknown field" in server.objections([pod], "privileged")


@pytest.mark.slow
def test_an_overlay_sets_every_image_and_no_node_is_watched_unasked(tmp_path):
    pods = pods_in(build(tmp_path))
    images = {container["image"] for pod in pods for container in containers_of(pod)}
    assert images == {"team/enginewatch:1", "vllm/vllm-openai"}
    (node,) = (pod for pod in pods if pod["spec"].get("hostPID"))
    assert node["spec"]["nodeSelector"] == {"enginewatch/watch-node": "true"}


def test_each_pod_has_one_monitor_with_its_port_and_a_job_that_the_rules_know():
    monitors = documents_in("monitoring/pod-monitors.yaml")
    pods = pods_in(documents_in("server.yaml", "engine-pod.yaml", "daemonset.yaml"))
    pairs = [
        (pod, monitor)
        for pod, monitor in itertools.product(pods, monitors)
        if monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    ]
    assert [pod for pod, _ in pairs] == pods
    for pod, monitor in pairs:
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        ours = containers_of(pod)[0]
        assert endpoint["port"] in (port["name"] for port in ours["ports"])
        (job,) = (each for each in endpoint["relabelings"] if each["targetLabel"] == "job")
        assert f'up{{job="{job["replacement"]}"}}' in _alert_rules.render()


def test_the_prometheus_rule_has_prometheus_s_own_rules():
    (rule,) = yaml.safe_load_all(_alert_rules.TARGET.read_text())
    rules = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())
    assert rule["spec"] == rules, "Run `make docs`."
