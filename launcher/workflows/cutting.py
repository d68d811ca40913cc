"""`partition`: in this process, on the hosts that the flags name, or as one of torchrun's ranks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graphshard.common.messages import Message
from graphshard.errors import ClusterError, InputError
from graphshard.launcher.backends.choice import find_hosts
from graphshard.launcher.backends.config import CutConfig, Host, JobConfig
from graphshard.launcher.host.trainer_keeper import OWN_RUN_PREFIX
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.runner import run_job
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.failures import Failure
from graphshard.launcher.report.cut_progress import CutProgress
from graphshard.launcher.torchrun import entry
from graphshard.partition.config.options import AllOptions
from graphshard.partition.config.sources import Frame, is_frame
from graphshard.partition.store.manifest import MANIFEST_NAME, Manifest, read_manifest
from graphshard.partition.workers import publishing
from graphshard.partition.workers.packing import pack
from graphshard.partition.workers.site import Prepared


@dataclass
class Result:
    manifest: Manifest
    remarks: list[str] = field(default_factory=list)  # what was merged or left out
    bytes_sent: int = 0  # by all workers to each other
    is_for_user: bool = True  # under torchrun, only rank 0's is


def cut(source: Any, out: Path, options: AllOptions, cluster: CutConfig, progress: CutProgress) -> Result:
    """Cut `source`, which is what `pipeline.partition` takes, into `out`."""
    names_hosts = bool(cluster.hosts or cluster.local_hosts)
    is_in_a_trainer = os.environ.get("TORCHELASTIC_RUN_ID", "").startswith(OWN_RUN_PREFIX)
    stays_here = not names_hosts and (is_in_a_trainer or _is_in_memory([source, options.edges, options.nodes]))
    if (stays_here or cluster.local_hosts == 1) and not cluster.needs_an_agent:
        return _cut_here(source, out, options, progress)

    job = cluster.as_job()
    rank = entry.own_rank(job)
    if rank:
        entry.follow(job, None, None)
        return Result(read_manifest(out), is_for_user=False)
    listener = _Listener(out, options.force, progress)
    if rank == 0:
        order = messages.RunCut(parts=options.parts, out=out)
        entry.lead(None, job, listener.program(order, source, options))
        return listener.result()

    hosts = find_hosts(job)
    if len(hosts) == 1 and _is_this_machine(hosts[0]) and not cluster.needs_an_agent:
        return _cut_here(source, out, options, progress)
    publishing.check_target(out, options.force)
    logins = {host.name: host.login for host in hosts if host.login}
    order = messages.RunCut(parts=options.parts, out=out, cwd=Path.cwd(), stage=cluster.stage, logins=logins)
    job = job.model_copy(update={"max_restarts": cluster.max_restarts})
    _cut_on_agents(job, listener.program(order, source, options), listener)
    return listener.result()


def _cut_here(source: Any, out: Path, options: AllOptions, progress: CutProgress) -> Result:
    from graphshard.partition import pipeline  # a launcher does without the kernels

    outcome = pipeline.partition(source, out, options, progress)
    return Result(outcome.manifest, outcome.remarks)


def _cut_on_agents(job: JobConfig, program: Program, listener: "_Listener") -> None:
    try:
        run_job(None, job, program)
    except Failure:
        raise
    except ClusterError as error:
        advice = "Run the same command to go on from the last finished stage."
        if listener.is_published():
            advice = "The parts were whole and in place by then, so they can be used."
        raise ClusterError(f"{error}\n{advice}") from None


def _is_this_machine(host: Host) -> bool:
    return host.is_local or (host.login is None and host.name == os.environ.get("SLURMD_NODENAME"))


def _is_in_memory(source: Any) -> bool:
    if isinstance(source, Mapping):
        return _is_in_memory(list(source.values()))
    if isinstance(source, list | tuple):
        return any(map(_is_in_memory, source))
    return not isinstance(source, str | os.PathLike | int | float | None)


def _sendable(source: Any) -> Any:
    """`source` with its paths as text and its tables as Arrow's."""
    if isinstance(source, Mapping):
        return {key: _sendable(value) for key, value in source.items()}
    if isinstance(source, list | tuple):
        return [_sendable(item) for item in source]
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    if not _is_in_memory(source):
        return source
    if not is_frame(source):
        raise InputError(
            f"A {type(source).__name__} in memory cannot be sent to other hosts. Save it where they can read it, and "
            "give that path; or cut it here, with no cluster settings."
        )
    try:
        return Frame(source)
    except ValueError as error:
        raise InputError(f"Cannot read the {type(source).__name__}: {error}.") from None


class _Listener:
    """The launcher's share of a cut: it shows the progress, and takes the manifest."""

    def __init__(self, out: Path, force: bool, progress: CutProgress) -> None:
        self._out = out
        self._force = force
        self._progress = progress
        self._prepared: Prepared | None = None
        self._ends: list[messages.CutDone] = []

    def program(self, order: messages.RunCut, source: Any, options: AllOptions) -> Program:
        payload = pack((_sendable(source), options)).tobytes()
        return Program(
            order, payload=payload, before_attempt=self._ends.clear, on_message=self._hear, commit=self._commit
        )

    def result(self) -> Result:
        assert self._prepared
        remarks = [remark for end in self._ends for remark in end.remarks]
        manifest = Manifest.model_validate_json(self._prepared.manifest)
        return Result(manifest, remarks, sum(end.bytes_sent for end in self._ends))

    def is_published(self) -> bool:
        path = self._out / MANIFEST_NAME
        return self._prepared is not None and path.is_file() and path.read_bytes() == self._prepared.manifest.encode()

    def _commit(self, message: messages.CutPrepared) -> int | None:
        self._prepared = Prepared.model_validate_json(message.data)
        return publishing.commit(self._out, self._force, self._prepared)

    def _hear(self, message: Message) -> None:
        match message:
            case messages.CutStage():
                self._progress.stage(message.name, message.total)
            case messages.CutAdvanced() if message.stage == self._progress.current_stage:
                self._progress.advance(message.amount)
            case messages.CutResumed():
                self._progress.resumed(message.name)
            case messages.CutEstimate():
                self._progress.estimate(message.memory, message.out, message.scratch)
            case messages.CutDone():
                self._ends.append(message)
