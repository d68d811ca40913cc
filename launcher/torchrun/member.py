"""One process of a job under torchrun. When the job fails elsewhere, it exits, so that torchrun can start all anew."""

import os
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import graphshard
from graphshard.common.mailbox import Mailbox
from graphshard.common.messages import Message
from graphshard.errors import STOPPED_EXIT_CODE, ClusterError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.host import probe
from graphshard.launcher.host.programs import COLLECTIVE_LIMIT, describe_failure, join_ranks, run_program
from graphshard.launcher.host.trainer_keeper import TORCH_DEFAULTS
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.failures import STOPPED, Failure
from graphshard.launcher.protocol.remote_store import supervisor_of
from graphshard.launcher.torchrun import meeting
from graphshard.launcher.torchrun.host_server import HostServer
from graphshard.launcher.torchrun.hub import Hub, channel_on, ticket
from graphshard.launcher.torchrun.seat import Seat
from graphshard.trainer.run import checkpoint_index

if TYPE_CHECKING:
    from graphshard.trainer.components import Components

_CAUSE_SECONDS = 2  # how long to wait for another process's death to show, after an error that it may have caused
_CLEANUP_SECONDS = 10
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Member:
    """Entering the context joins the job. Leaving it waits for every rank, or tells them of the exception."""

    components: "Components"

    def __init__(self, seat: Seat, cluster: JobConfig, parts: Path | None, run: Path | None, hub: Hub | None) -> None:
        """`parts` is their folder here, if that is not rank 0's. Rank 0 gives the `hub`."""
        self._seat, self._cluster, self._parts, self._run, self._hub = seat, cluster, parts, run, hub
        self._replies: Mailbox[Any] = Mailbox()
        self._one_request, self._ending = threading.Lock(), threading.Lock()
        self._stop_requested, self._all_left, self._has_left = (threading.Event() for _ in range(3))
        self._server: HostServer | None = None
        self._program: messages.Run | None = None
        self._owns_group = False

    def __enter__(self) -> "Member":
        os.environ.update({**TORCH_DEFAULTS, **os.environ, **self._cluster.env})
        welcome = self._meet()
        self._token, self._name = meeting.given_token() or welcome.token, welcome.names[self._seat.host]
        try:
            self._socket = socket.create_connection(welcome.hub, self._cluster.timeout)
            self._socket.sendall(ticket(self._token, welcome.attempt, self._seat.rank))
        except OSError as error:
            raise ClusterError(
                f"Cannot reach rank 0 at {welcome.hub[0]}: {error}. Check firewalls, or set --interface."
            ) from None
        with self._one_request:  # `_receive` needs the channel
            self._channel = channel_on(self._socket, self._receive)
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()
        try:
            self._channel.send(messages.Process(role="trainer", pid=os.getpid(), rank=self._seat.rank))
            self._start(self._reply(), welcome.attempt)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def run(self) -> None:
        """Run rank 0's program. A training run answers SIGTERM, as from a pod's eviction, with a checkpoint."""
        is_training = isinstance(self._program, messages.RunTraining)
        caught = _STOP_SIGNALS if is_training and threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, lambda *_: self._stop_requested.set()) for number in caught}
        try:
            run_program(self.components, self._program)
        except SystemExit as leaving:
            if leaving.code == STOPPED_EXIT_CODE:
                raise Failure(STOPPED) from None
            if leaving.code:
                raise
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import torch.distributed as dist

        code = error.code if isinstance(error, SystemExit) else getattr(error, "exit_code", 1) if error else 0
        if error and code not in (None, 0, STOPPED_EXIT_CODE):
            self._report(error)
        else:
            self._channel.send(messages.Exit(rank=self._seat.rank, code=0))
            if not self._all_left.wait(COLLECTIVE_LIMIT.total_seconds()):  # the others may still need this server
                self._abort("This rank is done, and after an hour the others are not. Do all take the same steps?", 1)
            if self._owns_group and dist.is_initialized():
                dist.destroy_process_group()
        self._has_left.set()
        if hasattr(self, "components"):
            self.components.client.close()
        if self._hub:
            self._hub.wait(_CLEANUP_SECONDS)
        if self._server:
            self._server.stop(_CLEANUP_SECONDS)
        self._channel.close(wait=1)
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)

    def _report(self, error: BaseException) -> None:
        report = describe_failure(error, f"Rank {self._seat.rank} on host {self._name}", is_script=True)
        if report.may_be_an_effect:
            self._has_left.wait(_CAUSE_SECONDS)
        self._ending.acquire()  # from here this thread ends the process, with the exception
        self._channel.send(report.model_copy(update={"rank": self._seat.rank})).wait(_CLEANUP_SECONDS)

    def _meet(self) -> meeting.Welcome:
        seat, cluster = self._seat, self._cluster
        manifests = self._run.glob(f"{checkpoint_index.FOLDER}/*/{checkpoint_index.MANIFEST}") if self._run else ()
        hello = meeting.Hello(
            version=graphshard.__version__,
            name=socket.gethostname(),
            trainers_per_host=seat.trainers_per_host,
            newest_checkpoint=max((int(m.parent.name) for m in manifests if m.parent.name.isdecimal()), default=0),
            host=None if seat.local_rank else probe.describe_host(False, cluster.device != "cpu"),
        )
        hello.token_proof = meeting.proof(meeting.given_token(), hello.nonce)
        welcome = meeting.receive(seat, hello, self._hub.plan) if self._hub else meeting.greet(seat, hello)
        if welcome.failed:
            raise Failure(welcome.failed)
        return welcome

    def _start(self, order: messages.Start, attempt: str) -> None:
        import torch
        import torch.distributed as dist

        from graphshard.trainer.components import Components

        os.environ.update({**order.default_environment, **os.environ, **order.environment})
        credentials = replace(order.placement.credentials, token=self._token)
        placement = replace(order.placement, local_rank=self._seat.local_rank, credentials=credentials)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(placement.cores)
        self._program, self._owns_group = order.program, not dist.is_initialized()
        ranks, device = join_ranks(placement, dist.PrefixStore(attempt, meeting.torchruns_store(self._seat)))
        supervisor = supervisor_of(order, ranks.rank, self._ask, self._channel.send, self._stop_requested)
        self.components = Components(ranks, supervisor, device)

    def _ask(self, request: messages.StoreRequest) -> Any:
        with self._one_request:
            self._channel.send(request)
            return self._reply()

    def _reply(self) -> Any:
        try:
            return self._replies.get(timeout=COLLECTIVE_LIMIT.total_seconds())
        except queue.Empty:
            raise ClusterError("Rank 0 gave no answer in an hour. See its output.") from None

    def _receive(self, message: Message) -> None:
        match message:
            case messages.Serve():
                order = message.model_copy(update={"parts_folder": self._parts or message.parts_folder})
                with self._one_request:
                    self._server = HostServer(self._channel, self._name, order, self._token, self._cluster)
            case messages.Exit():
                self._all_left.set()
            case messages.Failed():
                self._abort(message.text, message.exit_code)
            case messages.Closed():
                self._abort("Rank 0 died: it was killed, ran out of memory, or crashed.", 1)
            case _:
                self._replies.put(message)

    def _watch(self, torchrun: int) -> None:
        # Later than the hub gives up, which can name the rank that is lost.
        patience = (1 + PATIENCE) / 2 * self._cluster.timeout
        while not self._has_left.wait(0.2):
            if os.getppid() != torchrun:
                self._abort("torchrun has ended.", 1)
            if (silence := self._channel.silent_seconds) > patience:
                self._abort(f"Rank 0 is lost: nothing has come from it for {silence:.0f} seconds. Check its link.", 1)

    def _abort(self, text: str, code: int) -> None:
        """End this process from another thread, since the main one may be stuck in a collective."""
        if self._all_left.is_set() or not self._ending.acquire(blocking=False):
            return
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            print(f"graphshard: {text}", file=sys.stderr, flush=True)
        if self._server:
            self._server.stop(_CLEANUP_SECONDS)
        os._exit(code)
