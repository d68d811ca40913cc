"""The endpoint on trained models: its answers, kept rows and reloads, and the real process under load."""

import json
import os
import re
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import psutil
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st

import graphshard as gs
from graphshard.launcher.endpoint.loading import load_run
from tests.launcher.endpoint.clients import Client, Reply, endpoint_here
from tests.support import cut_files, running, table, train_here, wait_for, with_descendants

pytestmark = pytest.mark.xdist_group("endpoint")
FIRST_ID = 2**63  # past int64
START = 1_700_000_000
CONFORMANCE = ["status_code_conformance", "content_type_conformance", "response_schema_conformance"]
GRAPH = "edges: {rates: {file: e.csv, time: at, label: {column: rating, below: 0}, features: [rating], reverse: true}}"


def ratings():
    """A rating every minute. A third of the traders get bad ones. Trader 30 first appears in rating 300."""
    random = np.random.default_rng(0)
    src, dst = random.integers(30, size=(2, 320))
    dst[300::4] = 30
    values = random.integers(-3, 4, size=320) + np.where(dst % 3, 3, -2)
    return [
        {"src": FIRST_ID + int(src[i]), "dst": FIRST_ID + int(dst[i]), "rating": int(values[i]), "at": START + 60 * i}
        for i in range(320)
    ]


RATINGS = ratings()
PAIRS = {"src": [row["src"] for row in RATINGS[300:]], "dst": [row["dst"] for row in RATINGS[300:]]}
END = RATINGS[-1]["at"] + 1


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """Parts with the first 300, 310 and 320 ratings, and two runs on the first."""
    folder = tmp_path_factory.mktemp("weeks")
    parts = {}
    for count in (300, 310, 320):
        columns = zip(*(row.values() for row in RATINGS[:count]), strict=True)
        files = {"graph.yaml": GRAPH, "e.csv": table("src,dst,rating,at", *columns)}
        parts[count] = cut_files(folder, files, 2, edge_split="0.8,0.1,0.1")
    runs = [folder / "run 1", folder / "run-2"]
    for seed, run in enumerate(runs):
        model = {"model": "residual", "history": True, "fanout": [3], "sampling": "latest", "hidden": 8}
        train_here(parts[300], run, epochs=1, batch_size=24, lr=0.02, seed=seed, device="cpu", **model)
    return SimpleNamespace(folder=folder, parts=parts, runs=runs)


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def probabilities(reply):
    return [row["probability"] for row in reply.predictions]


def offline(run, parts, **pairs):
    with gs.load(run, graph=parts, device="cpu") as model:
        return model.predict_pairs(*(list(map(str, pairs[end])) for end in ("src", "dst")), time=pairs["time"])


def test_kept_rows_count_once_through_retries_and_reloads(weeks, tmp_path):
    expected = pytest.approx(
        offline(weeks.runs[0], weeks.parts[320], **PAIRS, time=END)["probability"].to_pylist(), abs=1e-5
    )
    point(tmp_path / "parts", weeks.parts[300])
    flags = {"graph": tmp_path / "parts", "max_kept": 30, "device": "cpu"}
    with endpoint_here(partial(load_run, weeks.runs[0]), **flags) as client:
        refusal = client.predict(**PAIRS, time=END)
        assert refusal.status == 422 and str(FIRST_ID + 30) in refusal.text
        skipping = client.predict(**PAIRS, time=END, unknown="skip")
        assert skipping.json["skipped"] == [FIRST_ID + 30] and len(skipping.predictions) == 15
        assert probabilities(client.predict(**PAIRS, time=END, new={"rates": RATINGS[300:]})) == expected
        assert client.status()["kept_rows"] == 0

        for _ in range(2):
            assert client.keep(key="today", new={"rates": RATINGS[300:]}).json["kept_rows"] == 20
        assert client.keep(key="today", new={"rates": RATINGS[301:]}).status == 409
        assert client.keep(new={"rates": RATINGS[300:]}).status == 413
        assert client.keep(new={"rates": [RATINGS[-1], RATINGS[-1] | {"at": "soon"}]}).status == 422
        assert probabilities(client.predict(**PAIRS, time=END)) == expected

        for target, kept in [(weeks.parts[300], 20), (tmp_path / "gone", 20), (weeks.parts[310], 10)]:
            point(tmp_path / "parts", target)
            status = client.reload()
            assert status["kept_rows"] == kept
            assert (
                client.metric("last_reload_failed") == ("gone" in str(status["reload_error"])) == (not target.exists())
            )
            assert probabilities(client.predict(**PAIRS, time=END)) == expected

        assert client.call("DELETE", "/rows").json == {"kept_rows": 0}
        assert probabilities(client.predict(**PAIRS, time=END)) != expected
        assert client.keep(key="today", new={"rates": RATINGS[310:]}).json["kept_rows"] == 10


def test_a_run_of_another_task_does_not_take_over(weeks, tmp_path):
    train_here(weeks.parts[300], tmp_path / "links", task="link", fanout=[2], hidden=4, epochs=1, device="cpu")
    point(tmp_path / "current", tmp_path / "links")
    with endpoint_here(partial(load_run, tmp_path / "current"), device="cpu") as client:
        point(tmp_path / "current", weeks.runs[0])
        assert "has --task edge, and the clients expect link" in client.reload()["reload_error"]
        partners = client.predict(ids=[FIRST_ID], top_k=2).predictions
    assert [(row["src"], row["rank"]) for row in partners] == [(FIRST_ID, 1), (FIRST_ID, 2)]
    assert all(FIRST_ID <= int(row["dst"]) < FIRST_ID + 30 for row in partners)


def new_certificate(folder):
    """Write cert.pem and key.pem, and return a context that trusts only them."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem"
    with running(
        request, "-subj /CN=test -addext subjectAltName=IP:127.0.0.1", program=["openssl"], cwd=folder
    ) as made:
        assert made.finish()[0] == 0
    return ssl.create_default_context(cafile=folder / "cert.pem")


@contextmanager
def real_processes(weeks):
    folder = weeks.folder
    point(folder / "current", weeks.runs[0])
    trust = new_certificate(folder)
    environment = {name: value for name, value in os.environ.items() if name != "GRAPHSHARD_TOKEN"}
    flags = "--servers servers.json --port 0 --tls-cert cert.pem --tls-key key.pem --device cpu --timeout 200"
    with running("serve", weeks.parts[300], "--local-hosts 2", cwd=folder) as servers:
        servers.until((folder / "servers.json").exists)
        with running("endpoint current", flags, cwd=folder, env=environment) as endpoint:
            pattern = r"the token is (\S+)\n.* answers on https://127\.0\.0\.1:(\d+),"
            token, port = endpoint.until(lambda: re.search(pattern, endpoint.printed())).groups()
            client = Client(int(port), token, trust)
            client.reload = lambda: client.reloaded(partial(endpoint.process.send_signal, signal.SIGHUP))
            yield SimpleNamespace(client=client, endpoint=endpoint, servers=servers)


@pytest.fixture(scope="module")
def real(weeks):
    """`graphshard endpoint` with TLS and a token of its own, on the two hosts of `graphshard serve`."""
    with real_processes(weeks) as processes:
        yield processes


def graph_servers(real):
    family = with_descendants([psutil.Process(real.servers.process.pid)])
    return [process for process in family if "server_main" in " ".join(process.cmdline())]


def test_no_answer_goes_astray_through_a_reload_and_a_killed_server(weeks, real):
    """Each request has a pair and a time of its own, and is checked against the run that says it answered."""
    client = real.client
    rows = RATINGS[60:300]
    asked = {
        "src": [row["src"] for row in rows],
        "dst": [row["dst"] for row in rows],
        "time": [row["at"] for row in rows],
    }
    expected = {str(run): offline(run, weeks.parts[300], **asked)["probability"].to_numpy() for run in weeks.runs}
    assert all(len(np.unique(scores.round(4))) > 100 for scores in expected.values())
    answered_by = []
    may_stop = threading.Event()

    def keep_asking(seed):
        random = np.random.default_rng(seed)
        with closing(client.connect()) as connection:
            while not may_stop.is_set():
                chosen = random.integers(len(rows), size=random.integers(1, 4))
                body = {name: [values[i] for i in chosen] for name, values in asked.items()}
                is_bad = random.random() < 0.1
                if is_bad:
                    body["dst"][0] = FIRST_ID + 100 + seed
                connection.request("POST", "/predict", json.dumps(body), client.headers)
                reply = Reply.on(connection)
                if is_bad:
                    assert reply.status == 422 and str(body["dst"][0]) in reply.text
                    continue
                assert {name: [row[name] for row in reply.predictions] for name in body} == body
                run = unquote(reply.headers["Graphshard-Run"])
                np.testing.assert_allclose(probabilities(reply), expected[run][chosen], atol=1e-5)
                answered_by.append(run)

    def wait_for_more_answers():
        count = len(answered_by) + 40
        wait_for(lambda: len(answered_by) > count or any(asker.done() for asker in askers))

    with ThreadPoolExecutor(8) as threads:
        askers = [threads.submit(keep_asking, seed) for seed in range(8)]
        try:
            wait_for_more_answers()
            point(weeks.folder / "current", weeks.runs[1])
            assert client.reload()["reload_error"] is None
            wait_for_more_answers()
            graph_servers(real)[0].kill()
            wait_for_more_answers()
        finally:
            may_stop.set()
        for asker in askers:
            asker.result()
    assert (answered_by[0], answered_by[-1]) == tuple(expected)
    assert "Restarting it" in real.servers.printed()
    assert client.metric("batch_requests_sum") > client.metric("batch_requests_count")
    mapped = [region.path for region in psutil.Process(real.endpoint.process.pid).memory_maps()]
    assert not [path for path in mapped if path.startswith(str(weeks.parts[300]))]


def test_a_reload_renews_the_certificate_and_a_failed_one_says_so(weeks, real):
    client = real.client
    run = client.status()["run"]
    point(weeks.folder / "current", weeks.folder / "nothing")
    client.tls.load_verify_locations(cadata=ssl.DER_cert_to_PEM_cert(*new_certificate(weeks.folder).get_ca_certs(True)))
    status = client.reload()
    assert status["run"] == run and "nothing" in status["reload_error"]
    assert f"The reload failed, so {run} still answers" in real.endpoint.printed()
    client.tls = ssl.create_default_context(cafile=weeks.folder / "cert.pem")
    assert client.predict(src=[FIRST_ID], dst=[FIRST_ID + 1]).predictions


def test_schemathesis_finds_no_failure(weeks, real):
    schema = schemathesis.openapi.from_dict(real.client.call("GET", "/openapi.json").json)
    operations = [result.ok() for result in schema.get_all_operations()]
    assert {operation.path for operation in operations} == {"/predict", "/rows", "/status", "/metrics", "/health"}
    checks = [schemathesis.checks.not_a_server_error, *schemathesis.checks.CHECKS.get_by_names(CONFORMANCE)]
    options = {"base_url": f"https://127.0.0.1:{real.client.port}", "verify": str(weeks.folder / "cert.pem")}
    for operation in operations:
        modes = (
            list(schemathesis.GenerationMode)
            if operation.method.upper() == "POST"
            else [schemathesis.GenerationMode.POSITIVE]
        )
        for mode in modes:

            @settings(max_examples=15)
            @given(operation.as_strategy(generation_mode=mode))
            def check(case):
                case.call_and_validate(headers=real.client.headers, checks=checks, **options)

            check()


CELLS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.lists(st.integers(), max_size=2)
)
ODD = CELLS | st.sampled_from(
    [2**63, 2**64, -(2**63) - 1, 10**400, "2023-11-15", "9999-12-31", "1e999", [[]], ["a", 1]]
)


@settings(max_examples=100)
@given(
    st.sampled_from(["/predict", "/rows"]),
    st.dictionaries(st.sampled_from([*RATINGS[0], "time", "x"]), ODD, max_size=2),
)
def test_odd_values_in_a_sound_request_cause_no_failure(real, path, odd):
    """Requests from the schema alone seldom name a real table or ID, and so do not get far."""
    body = {"new": {"rates": [RATINGS[-1], RATINGS[-1] | odd]}, "unknown": "new"}
    if path == "/predict":
        body |= {"src": [odd.get("src", FIRST_ID)], "dst": [FIRST_ID], "time": odd.get("time", END)}
    reply = real.client.call("POST", path, body)
    assert reply.status == 200 or (odd and reply.status == 422), reply.text + real.endpoint.printed()[-3000:]
    assert reply.json


def is_refused(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_lets_a_begun_request_finish(real):
    """This ends the shared process, so it is the last test."""
    client = real.client
    body = json.dumps({"src": [FIRST_ID], "dst": [FIRST_ID + 1]}).encode()
    with closing(client.begin("/predict", len(body))) as begun:
        wait_for(lambda: client.metric("queued_requests") == 1)
        real.endpoint.process.terminate()
        wait_for(lambda: is_refused(client.port))
        begun.send(body)
        assert Reply.on(begun).predictions[0]["dst"] == FIRST_ID + 1
    status, printed = real.endpoint.finish()
    assert status == 0 and "Traceback" not in printed
