"""The manifests, on a real kube-apiserver that listens on loopback. No pod runs."""

import json
import secrets
import shutil
import ssl
import urllib.error
import urllib.request
from contextlib import suppress

import pytest
import yaml

from tests.support import ROOT, cli, free_port, running, words

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not shutil.which("kube-apiserver"), reason="needs kube-apiserver and etcd: see CONTRIBUTING.md"),
]
PATHS = {"Secret": "api/v1/{}/secrets", "Service": "api/v1/{}/services", "Job": "apis/batch/v1/{}/jobs"}


@pytest.fixture(scope="module")
def create(tmp_path_factory):
    """A function that submits one object's YAML, and returns the status and what the server stored or said."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    client, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    with running("genrsa -out", folder / "key", "2048", program=["openssl"]) as openssl:
        assert openssl.finish()[0] == 0
    store = (
        f"--listen-client-urls http://{client} --advertise-client-urls http://{client} --listen-peer-urls http://{peer}"
    )
    flags = words(f"--etcd-servers http://{client} --bind-address 127.0.0.1 --secure-port {port.partition(':')[2]}")
    flags += words("--advertise-address 127.0.0.1 --endpoint-reconciler-type none --authorization-mode RBAC")
    flags += words("--cert-dir . --token-auth-file tokens --service-cluster-ip-range 10.99.0.0/24")
    flags += words(
        "--service-account-key-file key --service-account-signing-key-file key --service-account-issuer test"
    )

    def call(path, body=None):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/yaml"}
        trust = ssl.create_default_context(cafile=folder / "apiserver.crt")
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        try:
            with opener.open(urllib.request.Request(f"https://{port}/{path}", body, headers), timeout=30) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def is_ready():
        with suppress(OSError):
            return call("api/v1/namespaces/default")[0] == 200

    with (
        running(store, program=["etcd"], cwd=folder),
        running(flags, program=["kube-apiserver"], cwd=folder) as server,
    ):
        server.until(is_ready)
        yield lambda text: call(
            PATHS[yaml.safe_load(text)["kind"]].format("namespaces/default") + "?fieldValidation=Strict", text.encode()
        )
        server.process.kill()


def test_the_template_is_accepted_and_a_misspelling_is_not(create):
    service, job = (ROOT / "deploy/kubernetes/job.yaml").read_text().split("---\n")
    status, refusal = create(job.replace("workingDir", "workDir"))
    assert status == 400 and "unknown field" in refusal
    assert [create(text)[0] for text in (service, job)] == [201, 201]


@pytest.mark.parametrize("flags", ["", "--nodes 12 --gpus 8 --cpus 32 --memory 200Gi --secret s3 --namespace default"])
def test_a_filled_manifest_is_stored_as_it_was_meant(create, flags):
    arguments = [
        "parts",
        "--out",
        "n",
        "--lr",
        "1e-3",
        "--epochs",
        "010",
        "--model-args",
        "a=yes: $(HOME) #",
        "--target",
        "y",
    ]
    name = f"job-{len(flags)}"
    printed = cli(
        f"kubernetes train --image example/graphshard:1 --volume data --name {name}", flags, "--", arguments
    ).stdout
    answers = [create(text) for text in printed.split("---\n")]
    assert [status for status, _ in answers] == [201] * 3, answers
    (_, service), (_, job) = answers[1:]
    pod = job["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert container["args"] == ["train", *(word.replace("$", "$$$$") for word in arguments)]
    assert f"--nnodes={job['spec']['completions']}" in container["command"]
    assert container["resources"].get("limits", {}).get("nvidia.com/gpu") == ("8" if flags else None)
