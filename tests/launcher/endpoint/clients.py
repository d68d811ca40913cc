"""An HTTP client for the endpoint's tests, and an endpoint in the test's own process."""

import asyncio
import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass

from graphshard.launcher.endpoint.config import EndpointConfig
from graphshard.launcher.endpoint.serving import Server
from tests.support import wait_for

TOKEN = "a-token-for-the-tests"


def refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @classmethod
    def on(cls, connection):
        response = connection.getresponse()
        return cls(response.status, response.headers, response.read().decode())

    @property
    def json(self):
        return json.loads(self.text, parse_constant=refuse_constant)

    @property
    def predictions(self):
        assert self.status == 200, self.text
        return self.json["predictions"]


class Client:
    def __init__(self, port, token=TOKEN, tls=None):
        self.port = port
        self.headers = {"Authorization": f"Bearer {token}"}
        self.tls = tls

    def connect(self):
        if self.tls:
            return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=120, context=self.tls)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def call(self, method, path, body=None, headers=None):
        """A `body` that is an iterator is sent in chunks."""
        text = json.dumps(body) if isinstance(body, dict | list) else body
        with closing(self.connect()) as connection:
            connection.request(method, path, text, self.headers if headers is None else headers)
            return Reply.on(connection)

    def begin(self, path, length):
        """A connection that has sent a request's headers, and none of its body."""
        connection = self.connect()
        connection.request("POST", path, headers={**self.headers, "Content-Length": str(length)})
        return connection

    def predict(self, **body):
        return self.call("POST", "/predict", body)

    def keep(self, **body):
        return self.call("POST", "/rows", body)

    def status(self):
        return self.call("GET", "/status").json

    def metric(self, name):
        lines = [line.rpartition(" ") for line in self.call("GET", "/metrics").text.splitlines()]
        return sum(float(value) for found, _, value in lines if found == f"graphshard_{name}")

    def reloaded(self, ask):
        """The status, once the reload that `ask` causes has ended."""
        before = self.status()["reloads"]
        ask()
        wait_for(lambda: self.status()["reloads"] > before)
        return self.status()


@contextmanager
def endpoint_here(load, **flags):
    """The real server, in a thread. `load` takes the flags and gives a `Loaded`. Yields a client with `reload`."""
    config = EndpointConfig(**flags)
    wants_reload = threading.Event()
    server = Server(lambda: load(config), config, TOKEN, wants_reload)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(listener.getsockname()[1])
        client.reload = lambda: client.reloaded(wants_reload.set)
        client.waiting = lambda: len(server.scorer._waiting)
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(60)
            server.scorer.loaded.model.close()
