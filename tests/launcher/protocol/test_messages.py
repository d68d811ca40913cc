"""The channel, its typed messages, and the run store that is reached through it."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphshard.common.files import checksum
from graphshard.common.mailbox import Mailbox
from graphshard.errors import InputError
from graphshard.launcher.protocol import remote_store
from graphshard.launcher.protocol.channel import Channel
from graphshard.launcher.protocol.messages import (
    Closed,
    FileChunk,
    Output,
    RunPrediction,
    RunScript,
    RunTraining,
    Start,
)
from graphshard.server.rpc.peer import Endpoint
from graphshard.trainer.config.settings import PredictConfig, TrainConfig
from graphshard.trainer.run.store import FolderStore
from graphshard.trainer.runtime.placement import Placement


def carried(messages, before=b""):
    """All that the far end of a channel hears."""
    (reader, writer), inbox = os.pipe(), Mailbox()
    os.write(writer, before)
    channel = Channel(reader, writer, inbox.put)
    for message in messages:
        channel.send(message)
    channel.close()
    heard = [inbox.get(timeout=30)]
    while not isinstance(heard[-1], Closed):
        heard.append(inbox.get(timeout=30))
    return heard


@given(st.lists(st.tuples(st.text(), st.binary() | st.just(b"\n\x1egraphshard [")), max_size=5))
def test_messages_survive_a_login_scripts_noise(sent):
    messages = [FileChunk(name=name, data=data) for name, data in sent]
    heard = carried(messages, b"Welcome!\nno newline")
    assert [message for message in heard if not isinstance(message, Output)] == [*messages, Closed()]
    assert heard[0] == Output(data=b"Welcome!\n")


ODD = os.fsdecode(b"caf\xe9 '$x\n")  # not UTF-8, as a file name or an argument may be


@pytest.mark.parametrize(
    "program",
    [
        RunScript(script=Path("/", ODD), arguments=[ODD, ""]),
        RunTraining(config=TrainConfig(fanout=[{"a": 0, "*": "all"}, 5], model="m.py:M", model_args={"k": [1.5]})),
        RunPrediction(config=TrainConfig(), request=PredictConfig(top_k=3)),
    ],
)
def test_an_order_arrives_as_the_same_objects(program):
    placement = Placement(Path(ODD), Path("s"), "job", "f", (Endpoint("a", "1.2.3.4:5", (0, 1)),), gpus=(0,))
    order = Start(
        program=program,
        placement=placement,
        rendezvous=("a", 1),
        environment={"A": ODD},
        default_environment={},
        code={},
        direct_stores={"checkpoints": ODD},
        has_source=True,
    )
    heard, _ = carried([order])
    assert (type(heard.program), heard.placement, heard.model_dump()) == (type(program), placement, order.model_dump())


@pytest.mark.parametrize("header", [b'["process", {"pid": 1}, 0]', b'["Stop", {"now": true}, 0]'])
def test_a_message_of_another_version_is_not_guessed_at(header):
    assert carried([], b"\x1egraphshard " + header + b"\n") == [Closed(is_other_version=True)]


@pytest.mark.parametrize("size", [0, 1, 8, 9, 24])
def test_a_remote_store_acts_as_the_folder_behind_it(size, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_store, "_CHUNK_BYTES", 8)
    folder, content, seen_early = FolderStore(tmp_path), bytes(range(size)), []

    def ask(request):
        seen_early.append(request.method == "write" and (tmp_path / "a/b").exists())
        (reply, _) = carried([remote_store.answer(folder, carried([request])[0])])
        assert max(len(request.data), len(reply.data)) <= 8
        return reply

    store = remote_store.RemoteStore(0, "run", ask)
    store.write("a/b", content)
    assert store.read("a/b") == (tmp_path / "a/b").read_bytes() == content and not any(seen_early)
    assert (store.sizes("a"), store.checksum("a/b"), store.unzips("a/b")) == (
        {"b": size},
        checksum(tmp_path / "a/b"),
        False,
    )
    store.append("log", b"12345")
    assert [store.truncate("log", limit) for limit in (None, 9, 2)] == [5, 5, 2]
    store.remove("a")
    with pytest.raises(InputError, match=r"Cannot read .*a/b"):
        store.read("a/b")
    with pytest.raises(InputError, match="not a name inside the run folder"):
        store.write("../b", b"")
