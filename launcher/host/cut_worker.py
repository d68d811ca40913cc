"""A host's worker in a job that cuts a graph, whether an agent or torchrun started it."""

import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from graphshard.common.machine import allow_many_files
from graphshard.common.messages import Message
from graphshard.errors import InputError
from graphshard.launcher.host.trainer_link import TrainerLink
from graphshard.launcher.protocol import messages
from graphshard.partition import pipeline
from graphshard.partition.store.holders import Holder
from graphshard.partition.work import Watcher
from graphshard.partition.workers.group import Group
from graphshard.partition.workers.packing import unpack
from graphshard.partition.workers.site import Prepared, Site

if TYPE_CHECKING:
    from torch.distributed import Store

_REPORT_SECONDS = 0.25


def cut(order: messages.Start, link: TrainerLink, store: "Store | None") -> None:
    """Take this host's share of the cut. The workers meet in `store`, which one host alone does not need."""
    program = order.program
    assert isinstance(program, messages.RunCut)
    placement = order.placement
    allow_many_files()
    group = Group()
    if len(placement.endpoints) > 1:
        from graphshard.partition.workers.gloo import join_group

        assert store is not None
        group = join_group(store, placement.host, len(placement.endpoints))
    link.send(messages.Joined(rank=placement.rank))

    def commit(prepared: Prepared) -> int | None:
        return link.ask(messages.CutPrepared(data=prepared.model_dump_json().encode())).value

    hosts = [Holder(name=each.host, login=program.logins.get(each.host)) for each in placement.endpoints]
    site = Site(group, hosts, program.stage, placement.cores * placement.trainers_per_host, commit)
    source, options = unpack(np.frombuffer(order.data, np.uint8))
    out = program.out
    if program.cwd and not program.cwd.is_dir():
        os.chdir(placement.scratch)  # so that no relative path finds a file of this host's home folder
        out = program.cwd / out
    try:
        outcome = pipeline.partition(source, out, options, _Reporter(link.send, group.rank), site)
    except MemoryError:
        name = hosts[group.rank].name
        raise InputError(f"Host {name} ran out of memory. Lower --memory, or use more or larger hosts.") from None
    link.send(messages.CutDone(remarks=outcome.remarks if group.rank == 0 else [], bytes_sent=group.bytes_sent))


class _Reporter(Watcher):
    """Passes a worker's progress on to the launcher, a few times a second."""

    def __init__(self, send: Callable[[Message], object], rank: int) -> None:
        self._send = send
        self._is_first = rank == 0
        self._lock = threading.Lock()
        self._stage = ""
        self._unsent = 0
        self._sent_at = 0.0

    def stage(self, name: str, total: int) -> None:
        with self._lock:
            self._stage = name
            self._unsent = 0
        if self._is_first:
            self._send(messages.CutStage(name=name, total=int(total)))

    def advance(self, amount: int) -> None:
        with self._lock:
            self._unsent += int(amount)
            if time.monotonic() - self._sent_at > _REPORT_SECONDS:
                self._send(messages.CutAdvanced(stage=self._stage, amount=self._unsent))
                self._unsent = 0
                self._sent_at = time.monotonic()

    def resumed(self, name: str) -> None:
        if self._is_first:
            self._send(messages.CutResumed(name=name))

    def estimate(self, memory: int, out_bytes: int, scratch_bytes: int) -> None:
        if self._is_first:
            self._send(messages.CutEstimate(memory=int(memory), out=int(out_bytes), scratch=int(scratch_bytes)))
