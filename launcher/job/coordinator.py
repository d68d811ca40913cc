"""Takes one attempt at a job from start to end. The launcher runs it, or under torchrun a thread of rank 0."""

import threading
import time

from graphshard.common.messages import Message
from graphshard.errors import STOPPED_EXIT_CODE, ClusterError
from graphshard.launcher.backends.config import ClusterConfig
from graphshard.launcher.job.devices import Devices, plan_devices
from graphshard.launcher.job.fleet import Fleet
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.servers import Graph, bring_up
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.failures import CUT_STOPPED, STOPPED, Failure
from graphshard.launcher.protocol.remote_store import answer
from graphshard.launcher.report.display import Display

_CAUSE_SECONDS = 3  # how long to wait for a process's death to show, after an error that it may have caused
_JOIN_SECONDS = 600


class Coordinator:
    """Plans the devices, has the hosts start their servers and trainers, and keeps the trainers' files.

    Args:
        fleet: The hosts.
        cluster: The job's flags.
        program: What the trainers run.
        display: The terminal and the logs.
        stop_requested: Once it is set, the trainers are asked to write a checkpoint and stop.
    """

    def __init__(
        self, fleet: Fleet, cluster: ClusterConfig, program: Program, display: Display, stop_requested: threading.Event
    ) -> None:
        self._fleet = fleet
        self._cluster = cluster
        self._program = program
        self._display = display
        self._stop_requested = stop_requested
        self._stores = program.local_stores()
        self._joined: set[int] = set()
        self._ended: set[int] = set()

    def run(self, graph: Graph | None) -> None:
        """Return once the program's result is written. Raises `Crash` if another attempt may succeed.

        A cut has no `graph` yet. Its hosts' servers then only answer health checks, by which a lost link shows.
        """
        self._program.before_attempt()
        descriptions = self._fleet.start(count_gpus=self._cluster.device != "cpu")
        devices = plan_devices(self._fleet.names, descriptions, self._cluster)
        self._announce(devices)
        servers = bring_up(self._fleet, descriptions, graph, self._cluster, self._cluster.servers)
        for host, order in enumerate(self._program.orders(graph, self._cluster, devices, servers)):
            self._fleet.send(host, order)

        try:
            self._serve_trainers(len(descriptions) * devices.trainers_per_host)
        except Failure as failure:
            if failure.report.may_be_an_effect:
                self._await_cause()
            raise
        if STOPPED_EXIT_CODE in self._fleet.exit_codes.values():
            raise Failure(STOPPED)
        self._program.on_success()

    def _announce(self, devices: Devices) -> None:
        if self._program.is_cut:
            self._display.say(f"Cutting on {len(self._fleet.names)} host(s).")
            return
        self._display.say(devices.summary, is_warning=self._program.is_script)  # a script's stdout stays its own
        for remark in devices.remarks:
            self._display.say(remark, is_warning=True)

    def _serve_trainers(self, count: int) -> None:
        """Answer the trainers until all `count` have ended."""
        join_deadline = time.monotonic() + max(_JOIN_SECONDS, self._cluster.timeout)
        has_sent_stop = False
        while len(self._ended) < count:
            self._handle(*self._fleet.poll())
            if self._stop_requested.is_set() and not has_sent_stop:
                if self._program.is_cut:
                    raise Failure(CUT_STOPPED)
                has_sent_stop = True
                self._fleet.broadcast(messages.Stop())
                self._display.say("Stopping at the next checkpoint, on request.")
            if len(self._joined) < count and time.monotonic() > join_deadline:
                raise ClusterError("The trainers did not all start. Run `graphshard doctor` with the same hosts.")

    def _await_cause(self) -> None:
        """A broken collective usually means that another process died. Wait briefly, to report that instead."""
        deadline = time.monotonic() + min(_CAUSE_SECONDS, self._cluster.timeout / 10)
        while time.monotonic() < deadline:
            try:
                self._handle(*self._fleet.poll())
            except Failure as later:
                if not later.report.may_be_an_effect:
                    raise

    def _handle(self, host: int, message: Message | None) -> None:
        match message:
            case messages.StoreRequest():
                self._fleet.send(host, answer(self._stores[message.store], message))
            case messages.CutPrepared() if self._program.commit:
                self._fleet.send(host, messages.StoreReply(rank=0, value=self._program.commit(message)))
            case messages.Joined():
                self._joined.add(message.rank)
            case messages.Gone():
                self._ended.add(message.rank)
            case Message():
                self._program.on_message(message)
