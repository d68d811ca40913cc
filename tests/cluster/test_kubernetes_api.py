"""The manifests, on a real kube-apiserver and Job controller that listen on loopback. No pod runs."""

import json
import secrets
import shutil
import ssl
import urllib.error
import urllib.request
from contextlib import suppress

import pytest
import yaml

from tests.support import ROOT, cli, free_port, running, wait_for, words

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not shutil.which("kube-apiserver"), reason="needs kube-apiserver and etcd: see CONTRIBUTING.md"),
]
CORE = "api/v1/namespaces/default"
PATHS = {"Secret": f"{CORE}/secrets", "Service": f"{CORE}/services", "Job": "apis/batch/v1/namespaces/default/jobs"}
PATHS["Deployment"] = "apis/apps/v1/namespaces/default/deployments"


class ApiServer:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.token = secrets.token_hex(16)

    def call(self, path, body=None, method=None, content_type="application/yaml"):
        """The status, and what the server stored or said."""
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": content_type}
        trust = ssl.create_default_context(cafile=self.folder / "apiserver.crt")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        url = f"https://127.0.0.1:{self.port}/{path}"
        try:
            with opener.open(urllib.request.Request(url, body, headers, method=method), timeout=30) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def create(self, text):
        return self.call(PATHS[yaml.safe_load(text)["kind"]] + "?fieldValidation=Strict", text.encode())

    def is_ready(self):
        with suppress(OSError):
            return self.call(CORE)[0] == 200

    def live_pods(self, job):
        """The names of a Job's pods that have neither failed nor been deleted."""
        _, found = self.call(f"{CORE}/pods?labelSelector=job-name%3D{job}")
        running = [pod["metadata"] for pod in found["items"] if pod["status"]["phase"] != "Failed"]
        return {pod["name"] for pod in running if "deletionTimestamp" not in pod}

    def set_phase(self, pod, phase):
        body = json.dumps({"status": {"phase": phase}}).encode()
        assert self.call(f"{CORE}/pods/{pod}/status", body, "PATCH", "application/merge-patch+json")[0] == 200


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    api = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    (api.folder / "tokens").write_text(f"{api.token},tester,1,system:masters\n")
    with running("genrsa -out", api.folder / "key", "2048", program=["openssl"]) as openssl:
        assert openssl.finish()[0] == 0
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    store = f"--listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer}"
    flags = words(
        f"--etcd-servers {client} --bind-address 127.0.0.1 --secure-port {api.port}",
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none --authorization-mode RBAC",
        "--cert-dir . --token-auth-file tokens --service-cluster-ip-range 10.99.0.0/24",
        "--service-account-key-file key --service-account-signing-key-file key --service-account-issuer test",
        "--disable-admission-plugins ServiceAccount",
    )
    with (
        running(store, program=["etcd"], cwd=api.folder),
        running(flags, program=["kube-apiserver"], cwd=api.folder) as server,
    ):
        server.until(api.is_ready)
        yield api
        server.process.kill()


@pytest.fixture
def job_controller(api):
    server = {"server": f"https://127.0.0.1:{api.port}", "certificate-authority": "apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": api.token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (api.folder / "kubeconfig").write_text(json.dumps(config))
    flags = "--kubeconfig kubeconfig --controllers job --leader-elect=false --secure-port 0"
    with running(flags, program=["kube-controller-manager"], cwd=api.folder) as controller:
        yield controller


def manifest(name, *flags):
    return cli(f"kubernetes train --image example/graphshard:1 --volume data --name {name}", *flags).stdout


def test_the_template_is_accepted_and_a_misspelling_is_not(api):
    service, job = (ROOT / "deploy/kubernetes/job.yaml").read_text().split("---\n")
    status, refusal = api.create(job.replace("workingDir", "workDir"))
    assert status == 400 and "unknown field" in refusal
    assert [api.create(text)[0] for text in (service, job)] == [201, 201]


def test_the_endpoints_manifest_is_accepted_and_its_parts_fit_together(api):
    texts = (ROOT / "deploy/kubernetes/endpoint.yaml").read_text().split("---\n")
    status, refusal = api.create(texts[1].replace("startupProbe", "startProbe"))
    assert status == 400 and "unknown field" in refusal
    answers = [api.create(text) for text in texts]
    assert [status for status, _ in answers] == [201, 201], answers
    (_, service), (_, deployment) = answers
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    (port,) = container["ports"]
    assert service["spec"]["ports"][0]["targetPort"] == port["name"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/health", "port": port["name"], "scheme": "HTTP"}
    assert container["env"][0]["name"] == "GRAPHSHARD_TOKEN" and "secretKeyRef" in container["env"][0]["valueFrom"]


@pytest.mark.parametrize("flags", ["", "--nodes 12 --gpus 8 --cpus 32 --memory 200Gi --secret s3 --namespace default"])
def test_a_filled_manifest_is_stored_as_it_was_meant(api, flags):
    arguments = words("parts --out n --lr 1e-3 --epochs 010 --model-args", ["a=yes: $(HOME) #"], "--target y")
    answers = [api.create(text) for text in manifest(f"job-{len(flags)}", flags, "--", arguments).split("---\n")]
    assert [status for status, _ in answers] == [201] * 3, answers
    (_, service), (_, job) = answers[1:]
    pod = job["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    device = ["--device=cuda"] if flags else []
    assert container["args"] == ["train", *device, *(word.replace("$", "$$$$") for word in arguments)]
    assert f"--nnodes={job['spec']['completions']}" in container["command"]
    assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == ("8" if flags else None)


def test_all_pods_come_back_soon_after_a_node_dies(api, job_controller):
    """One pod stays on its dead node, and the other seven fail. Counted together, those would wait ten minutes."""
    job = manifest("eight", "--nodes 8 -- parts --out run").split("---\n")[-1]
    assert api.create(job)[0] == 201
    job_controller.until(lambda: len(api.live_pods("eight")) == 8)
    first = api.live_pods("eight")
    stuck, *others = sorted(first)

    binding = {"kind": "Binding", "apiVersion": "v1", "metadata": {"name": stuck}, "target": {"name": "dead-node"}}
    assert api.call(f"{CORE}/pods/{stuck}/binding", json.dumps(binding).encode())[0] == 201
    api.set_phase(stuck, "Running")
    for pod in others:
        api.set_phase(pod, "Failed")
    assert api.call(f"{CORE}/pods/{stuck}", method="DELETE")[0] == 200  # the eviction, which no kubelet completes

    wait_for(lambda: len(api.live_pods("eight") - first) == 8, 120)
    assert api.call(f"{CORE}/pods/{stuck}")[1]["status"]["phase"] == "Running"
