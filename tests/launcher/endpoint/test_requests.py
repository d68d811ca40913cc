"""The real server around a model that the test can hold up: the token, batches, limits and deadlines."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

from graphshard import ClusterError, InputError
from graphshard.launcher.api.query_tables import query_table
from graphshard.launcher.api.scoring.questions import Answer
from graphshard.launcher.cli.commands.models import endpoint as command
from graphshard.launcher.endpoint.config import EndpointConfig
from graphshard.launcher.endpoint.scorer import Loaded
from graphshard.launcher.endpoint.serving import serve
from tests.launcher.endpoint.clients import TOKEN, Reply, endpoint_here
from tests.support import ROOT, wait_for


class HeldModel:
    """An ID's score is its length as text. Some IDs cause a failure, or a long reply."""

    kept_count = 0

    def __init__(self):
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.batches = []

    def answer_all(self, questions):
        self.batches.append(questions)
        assert self.may_answer.wait(120)
        return [self._answer(query_table({"id": question.ids}, {})["id"]) for question in questions]

    def _answer(self, ids):
        first = ids[0].as_py()
        if first == "unknown":
            return InputError("No such node.")
        if first in ("crash", "lost"):
            raise ZeroDivisionError if first == "crash" else ClusterError("Host h1 is silent.")
        score = {"nan": float("nan"), "inf": float("inf"), "long": "x" * (32 << 20)}
        return Answer(pa.table({"id": ids, "score": [score.get(i, len(str(i))) for i in ids.to_pylist()]}), [], [])

    def close(self):
        pass


@contextmanager
def around_a_held_model(**flags):
    model = HeldModel()
    with endpoint_here(lambda config: Loaded(model, Path("/run")), **flags) as client:
        client.model = model
        yield client
        model.may_answer.set()


@pytest.fixture(scope="module")
def client():
    with around_a_held_model(max_body="2K", max_ids=8, max_queue=7) as client:
        yield client


@contextmanager
def queued(client, lists_of_ids):
    """The first request holds the model up, and the others wait in order. Yields their replies to come."""
    client.model.may_answer.clear()
    client.model.batches.clear()
    with ThreadPoolExecutor(len(lists_of_ids)) as threads:
        replies = []
        try:
            for ids in lists_of_ids:
                replies.append(threads.submit(client.predict, ids=ids))
                wait_for(lambda: client.model.batches and client.waiting() == len(replies) - 1)
            yield replies
        finally:
            client.model.may_answer.set()


def bytes_until_cut_off(connection):
    """Read until the server ends the connection, and return how many bytes came."""
    received = 0
    with suppress(ConnectionError):
        while piece := connection.recv(1 << 20):
            received += len(piece)
    return received


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "é"])
def test_without_the_token_only_health_answers(client, header):
    headers = {"Authorization": header} if header else {}
    paths = ["/predict", "/rows", "/status", "/metrics", "/openapi.json", "/docs", "/health/", "/health/../status"]
    calls = [(method, path) for method in ("GET", "POST", "DELETE") for path in paths] + [("POST", "/health")]
    replies = [client.call(method, path, "{" * 3000, headers) for method, path in calls]
    assert {(reply.status, reply.text) for reply in replies} == {(401, replies[0].text)}
    assert client.call("GET", "/health", headers=headers).json == {"status": "ok"}


def test_waiting_requests_are_one_batch_and_a_bad_one_fails_alone(client):
    lists = [["first"], ["a", "bb"], ["unknown"], [333], ["dddd"] * 4, ["past the batch's IDs"]]
    with queued(client, lists) as replies:
        pass
    assert [len(batch) for batch in client.model.batches] == [1, 4, 1]
    for ids, reply in zip(lists, (reply.result() for reply in replies), strict=True):
        if ids == ["unknown"]:
            assert (reply.status, reply.json) == (422, {"detail": "No such node."})
        else:
            assert reply.json == {"predictions": [{"id": each, "score": len(str(each))} for each in ids]}


def test_an_unforeseen_failure_is_one_requests_and_a_lost_server_is_named(client):
    with queued(client, [["first"], ["a"], ["crash"], ["b"]]) as replies:
        pass
    assert [reply.result().status for reply in replies] == [200, 200, 500, 200]
    reply = client.predict(ids=["lost"])
    assert (reply.status, reply.json) == (503, {"detail": "Host h1 is silent."})


def test_a_full_queue_is_refused_before_the_body_is_sent(client):
    with queued(client, [[number] for number in range(7)]) as replies, closing(client.begin("/predict", 10)) as late:
        refusal = Reply.on(late)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
        assert client.metric("queued_requests") == 7
    assert [reply.result().predictions[0]["id"] for reply in replies] == list(range(7))
    assert client.metric("queued_requests") == 0
    assert client.metric('requests_total{path="/predict",status="429"}') == 1


def test_a_body_past_the_limit_is_refused_before_its_end(client):
    fits = json.dumps({"ids": [1]}).ljust(2048).encode()
    assert client.call("POST", "/predict", fits).status == 200
    assert client.call("POST", "/predict", iter([fits[:5], fits[5:]])).status == 200
    with closing(client.begin("/rows", 2049)) as declared:
        assert Reply.on(declared).status == 413
    with closing(client.connect()) as chunked:
        chunked.request("POST", "/predict", headers={**client.headers, "Transfer-Encoding": "chunked"})
        chunked.send(b"800\r\n" + fits + b"\r\n1\r\n \r\n")
        refusal = Reply.on(chunked)
    assert refusal.status == 413 and "--max-body" in refusal.text


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"ids": [1] * 9}, 413, "--max-ids is 8"),
        ({"src": [1], "dst": [1] * 9}, 413, "--max-ids is 8"),
        ({"ids": [1, 2], "top_k": 401}, 413, "at most 800 partners"),
        ({"ids": [1], "new": {"t": [{f"c{column}": 1} for column in range(50)]}}, 413, "2,500 cells"),
        ({"ids": [1, 2.5]}, 422, "ids.1: Input should be an integer or text"),
        ({"ids": [True]}, 422, "ids.0: Input should be an integer or text"),
        ({"ids": []}, 422, "ids: List should have at least 1"),
        ({"id": [1]}, 422, "id: There is no such field. There are dst, ids,"),
        ({"src": [1]}, 422, "both `src` and `dst`"),
        ({"ids": [1], "src": [1], "dst": [1]}, 422, "both `src` and `dst`"),
        ({"ids": [1], "new": {"t": "/etc/passwd"}}, 422, "new.t: Input should be a valid array"),
        ({"ids": [1], "new": {"t": [{"a": {}}]}}, 422, "new.t.0.a: Input should be a number"),
        ([1], 422, "The body: Input should be an object"),
        ("", 400, "Invalid JSON"),
        (b'{"ids": ["\xff"]}', 400, "Invalid JSON"),
        ('{"ids": ["\\ud800"]}', 400, "Invalid JSON"),
        ("[" * 2000, 400, "Invalid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause(client, body, status, cause):
    reply = client.call("POST", "/predict", body)
    assert reply.status == status and cause in reply.json["detail"], reply.text


def test_values_survive_json(client):
    for ids in ([2**64 - 1, 2**53 + 1, 0], [-(2**63), 2**63 - 1], ["9007199254740993", "é\n"]):
        assert [row["id"] for row in client.predict(ids=ids).predictions] == ids
    assert [row["id"] for row in client.predict(ids=[2**64, "a", -1]).predictions] == [str(2**64), "a", "-1"]
    assert [row["score"] for row in client.predict(ids=["nan", "inf", "abc"]).predictions] == [None, None, 3]

    nanoseconds = 1_700_000_000_123_456_789
    rows = [{"id": 2**63, "n": 1, "mixed": float("nan"), "v": [1, 2.5]}, {"id": 1, "n": 2.5, "mixed": "x"}]
    client.predict(ids=[1, 2], time=[nanoseconds, 1.5], new={"t": rows, "empty": []})
    (question,) = client.model.batches[-1]
    assert question.time == [str(nanoseconds), "1.5"]
    assert question.new == {"t": {"id": [str(2**63), "1"], "n": [1, 2.5], "mixed": [None, "x"], "v": [[1, 2.5], None]}}


def test_a_client_that_offers_http_2_is_answered_in_http_1(client):
    """Java's does so by default."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    assert client.call("POST", "/predict", {"ids": [12]}, client.headers | offer).predictions[0]["score"] == 2


def test_every_wait_has_a_deadline():
    with around_a_held_model(timeout=1) as client:
        address = ("127.0.0.1", client.port)
        not_reading = client.connect()
        not_reading.request("POST", "/predict", json.dumps({"ids": ["long"]}), client.headers)
        wait_for(lambda: client.metric("predictions_total") and not client.metric("queued_requests"))
        silent = socket.create_connection(address, 60)
        slow_headers = socket.create_connection(address, 60)
        slow_headers.sendall(b"POST /predict HTTP/1.1\r\nHost: x")
        slow_body = client.begin("/predict", 10)

        client.model.may_answer.clear()
        client.model.batches.clear()
        assert [client.predict(ids=[name]).status for name in ("held", "behind it")] == [504, 504]
        assert Reply.on(slow_body).status == 408
        assert [bytes_until_cut_off(connection) for connection in (silent, slow_headers)] == [0, 0]
        assert bytes_until_cut_off(not_reading.sock) < 32 << 20
        wait_for(lambda: client.call("GET", "/health").status == 503)

        client.model.may_answer.set()
        wait_for(lambda: client.call("GET", "/health").status == 200)
        assert [question.ids for (question,) in client.model.batches] == [["held"]]


def test_endless_headers_are_refused(client):
    with socket.create_connection(("127.0.0.1", client.port), 20) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nA: ".ljust((64 << 10) + 1, b"x"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_mistakes_in_the_flags_show_before_the_model_is_loaded(tmp_path, monkeypatch):
    (tmp_path / "cert.pem").write_text("no certificate")
    with pytest.raises(InputError, match=r"cert\.pem .* as PEM files"):
        serve(tmp_path, EndpointConfig(tls_cert=tmp_path / "cert.pem"))
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Choose another --port"):
        serve(tmp_path, EndpointConfig(port=taken.getsockname()[1]))
    with pytest.raises(InputError, match="--tls-key needs --tls-cert"):
        command.endpoint(tmp_path, tls_key="key.pem")
    monkeypatch.setattr(command, "find_spec", lambda name: name != "uvicorn")
    with pytest.raises(InputError, match=r"pip install 'graphshard\[endpoint\]'"):
        command.endpoint(tmp_path)


def test_the_manifest_runs_a_valid_command_and_gives_it_time_to_drain():
    _, deployment = yaml.safe_load_all((ROOT / "deploy/kubernetes/endpoint.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    name, _, *flags = container["args"]
    config = EndpointConfig(**dict(flag.removeprefix("--").replace("-", "_").split("=") for flag in flags))
    assert (name, config.host, config.port) == ("endpoint", "0.0.0.0", container["ports"][0]["containerPort"])
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + config.timeout + 7
