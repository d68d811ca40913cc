"""The ranks' first exchange, through torchrun's store.

torchrun keeps that store over restarts, and its restart counts differ between hosts. So rank 0 names each attempt, and
answers under a random key of each process: nobody can take an earlier attempt's answer for its own.
"""

import hmac
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

import pydantic

from graphshard.errors import ClusterError, InputError
from graphshard.launcher.protocol.messages import Described, Failed
from graphshard.launcher.torchrun.seat import Seat

if TYPE_CHECKING:
    from torch.distributed import Store

TOKEN_VARIABLE = "GRAPHSHARD_TOKEN"
JOIN_SECONDS, _CONNECT_SECONDS, _QUIET_SECONDS = 600, 30, 20
_LEAST_TOKEN_LENGTH, _POLL_SECONDS = 16, 0.05
_ATTEMPT = "graphshard/attempt"


class Hello(pydantic.BaseModel):
    nonce: str = pydantic.Field(default_factory=lambda: secrets.token_hex(16))
    version: str
    name: str
    trainers_per_host: int
    token_proof: str = ""  # empty without TOKEN_VARIABLE
    newest_checkpoint: int  # in the run folder as this process sees it
    host: Described | None  # from each host's first trainer


class Welcome(pydantic.BaseModel):
    attempt: str
    failed: Failed | None = None
    hub: tuple[str, int] = ("", 0)
    names: list[str] = []
    token: str = ""  # only if the hosts have none of their own


def given_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and not (len(token) >= _LEAST_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise InputError(
            f"{TOKEN_VARIABLE} must be {_LEAST_TOKEN_LENGTH} or more ASCII characters. Make one with "
            "`openssl rand -hex 32`."
        )
    return token


def proof(token: str, about: str) -> str:
    """Shows that a process has the token, without giving it away."""
    return hmac.new(token.encode(), about.encode(), "sha256").hexdigest() if token else ""


@cache
def torchruns_store(seat: Seat) -> "Store":
    from torch.distributed import TCPStore

    is_there = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # or it is gone, with rank 0's torchrun
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    limit, serves = timedelta(seconds=_CONNECT_SECONDS if is_there else JOIN_SECONDS), seat.rank == 0 and not is_there
    store = TCPStore(address, port, None, serves, limit, wait_for_workers=False, multi_tenant=True)
    store.set_timeout(timedelta(seconds=JOIN_SECONDS))
    return store


def greet(seat: Seat, hello: Hello) -> Welcome:
    """For every rank but 0."""
    with _using_store():
        store, greeted, key = torchruns_store(seat), b"", f"graphshard/welcome/{hello.nonce}"
        for _ in _polls(lambda: "Rank 0"):
            if store.check([key]):
                break
            if store.check([_ATTEMPT]) and (attempt := store.get(_ATTEMPT)) != greeted:
                store.set(f"graphshard/{attempt.decode()}/hello/{seat.rank}", hello.model_dump_json())
                greeted = attempt
        welcome = Welcome.model_validate_json(store.get(key))
        store.delete_key(key)  # it may hold the token
    return welcome


def receive(seat: Seat, own: Hello, plan: Callable[[str, list[Hello]], Welcome]) -> Welcome:
    """For rank 0: collect every rank's hello, and give all the answer of `plan`."""
    with _using_store():
        store, attempt = torchruns_store(seat), secrets.token_hex(8)
        store.set(_ATTEMPT, attempt)
        keys = {rank: f"graphshard/{attempt}/hello/{rank}" for rank in range(1, seat.world_size)}
        for _ in _polls(lambda: f"Rank {next((r for r, key in keys.items() if not store.check([key])), 1)}"):
            if not keys or store.check(list(keys.values())):
                break
        hellos = [Hello.model_validate_json(store.get(key)) for key in keys.values()]
    welcome = plan(attempt, [own, *hellos])
    with _using_store():
        for hello in hellos:
            store.set(f"graphshard/welcome/{hello.nonce}", welcome.model_dump_json())
    return welcome


def _polls(awaited: Callable[[], str]) -> Iterator[None]:
    started = time.monotonic()
    for limit in (_QUIET_SECONDS, JOIN_SECONDS):
        while time.monotonic() < started + limit:
            yield
            time.sleep(_POLL_SECONDS)
        if limit == _QUIET_SECONDS:
            print(f"{awaited()} has not joined the job yet. If it has failed, its output says why.", file=sys.stderr)
    raise ClusterError(
        f"{awaited()} did not join the job in {JOIN_SECONDS} seconds. Every rank must run the same command; see "
        "that one's output."
    )


@contextmanager
def _using_store() -> Iterator[None]:
    try:
        yield
    except RuntimeError:
        raise ClusterError(
            f"torchrun's store at {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']} is gone. See the output "
            "of rank 0, on that host."
        ) from None
    except pydantic.ValidationError:
        raise InputError("The hosts have different versions of graphshard. Install the same on all.") from None
