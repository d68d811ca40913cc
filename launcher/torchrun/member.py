"""One process of a job under torchrun. When the job fails elsewhere, it exits, so that torchrun can start all anew."""

import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from graphshard.common.messages import Message
from graphshard.errors import STOPPED_EXIT_CODE, ClusterError
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.host import probe
from graphshard.launcher.host.host_server import HostServer
from graphshard.launcher.host.programs import describe_failure, run_program
from graphshard.launcher.host.trainer_keeper import TORCH_DEFAULTS
from graphshard.launcher.host.trainer_link import TrainerLink
from graphshard.launcher.job.credentials import new_credentials
from graphshard.launcher.protocol import messages
from graphshard.launcher.protocol.channel import PATIENCE
from graphshard.launcher.protocol.failures import STOPPED, Failure
from graphshard.launcher.torchrun import rendezvous, tokens
from graphshard.launcher.torchrun.environment import RankInfo
from graphshard.launcher.torchrun.fleet import channel_on
from graphshard.launcher.torchrun.leader import Leader
from graphshard.trainer.run import checkpoint_index

if TYPE_CHECKING:
    from graphshard.trainer.components import Components

_CLEANUP_SECONDS = 10
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Member:
    """Entering the context joins the job. Leaving it waits for the job's outcome, and raises if that is a failure.

    Args:
        info: This process's rank.
        cluster: The flags that it was given.
        parts: Their folder on this host, if that is not rank 0's.
        run: The run folder as this process sees it.
        leader: On rank 0 only.
    """

    components: "Components"

    def __init__(
        self, info: RankInfo, cluster: JobConfig, parts: Path | None, run: Path | None, leader: Leader | None
    ) -> None:
        self.wait_limit: float | None = None  # the seconds to wait for the other ranks on leaving
        self._info = info
        self._cluster = cluster
        self._parts = parts
        self._run = run
        self._leader = leader
        self._link = TrainerLink(self._send)
        self._host_cleanup = ExitStack()
        self._host = _RankHostServer(self._send, self._host_cleanup, self._complete)
        self._host_thread = threading.Thread(target=self._serve_host, daemon=True)
        self._order: messages.Start | None = None
        self._owns_process_group = False
        self._outcome: messages.Finished | messages.Failed | None = None
        self._has_outcome = threading.Event()
        self._is_training = False  # from the order to start until it leaves: it may be stuck in a collective
        self._lock = threading.Lock()  # for the outcome and `_is_training`

    def __enter__(self) -> "Member":
        os.environ.update({**TORCH_DEFAULTS, **os.environ, **self._cluster.env})
        welcome = self._rendezvous()
        self._host_name = welcome.host_names[self._info.host]
        self._connect(welcome)
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()
        if self._info.local_rank == 0:
            self._host_thread.start()
        try:
            self._send(messages.Process(role="trainer", pid=os.getpid(), rank=self._info.rank))
            self._order = self._link.await_start()
            self._join(self._order, welcome.attempt)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def run(self) -> None:
        """Run rank 0's program. A training run answers SIGTERM, as from a pod's eviction, with a checkpoint."""
        assert self._order
        if isinstance(self._order.program, messages.RunCut):
            self._cut(self._order)
            return
        with ExitStack() as stack:
            if isinstance(self._order.program, messages.RunTraining):
                stack.enter_context(_setting_on_stop_signals(self._link.stop_requested))
            exit_code = run_program(self.components, self._order.program)
        if exit_code == STOPPED_EXIT_CODE:
            raise Failure(STOPPED)
        if not self._order.is_script:
            self.components.ranks.barrier()  # from here, every rank can read what any has written

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._lock:
            self._is_training = False
        exit_code = _exit_code_of(error)
        is_script = bool(self._order and self._order.is_script)
        try:
            if error and exit_code not in (0, STOPPED_EXIT_CODE):
                report = describe_failure(error, self._info.rank, self._host_name, is_script)
                self._send(report)
                self._has_outcome.wait(_CLEANUP_SECONDS)
                # A script sees its own exception, unless that only came from a failure elsewhere.
                is_own = self._outcome == report or not report.may_be_an_effect
                keeps_error = not isinstance(error, Exception) or (is_script and is_own)
            else:
                self._finish(exit_code)
                keeps_error = exit_code == STOPPED_EXIT_CODE
        finally:
            self._close()
        if isinstance(self._outcome, messages.Failed) and not keeps_error:
            raise Failure(self._outcome) from None

    def _cut(self, order: messages.Start) -> None:
        """A host's first rank is its worker, with all its cores. The others only wait for the outcome."""
        from graphshard.launcher.host.cut_worker import cut

        if self._info.local_rank == 0:
            cut(order, self._link, self._store)
        else:
            self._send(messages.Joined(rank=self._info.rank))

    def _rendezvous(self) -> rendezvous.Welcome:
        nonce = secrets.token_hex(16)
        hello = rendezvous.Hello(
            nonce=nonce,
            host_name=socket.gethostname(),
            trainers_per_host=self._info.trainers_per_host,
            token_proof=tokens.proof(tokens.given_token(), nonce),
            newest_checkpoint=_newest_checkpoint(self._run),
            network=probe.describe_network(resolve_name=False),
        )
        if self._leader:
            welcome = rendezvous.answer_all(self._info, hello, self._leader.start)
        else:
            welcome = rendezvous.greet(self._info, hello)
        if welcome.failed:
            raise Failure(welcome.failed)
        return welcome

    def _connect(self, welcome: rendezvous.Welcome) -> None:
        try:
            self._token = tokens.given_token() or Path(welcome.token_file or "").read_text()
            self._socket = socket.create_connection(welcome.coordinator, self._cluster.timeout)
            self._socket.sendall(tokens.ticket(self._token, welcome.attempt, self._info.rank))
        except OSError as error:
            raise ClusterError(
                f"Cannot reach rank 0 at {welcome.coordinator[0]}: {error}. Check firewalls, or set --interface."
            ) from None
        self._channel = channel_on(self._socket, self._receive)

    def _join(self, order: messages.Start, attempt: str) -> None:
        import torch
        import torch.distributed as dist

        os.environ.update({**order.default_environment, **os.environ, **order.environment})
        self._store = dist.PrefixStore(attempt, rendezvous.torchrun_store(self._info))
        if isinstance(order.program, messages.RunCut):
            return
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(order.placement.cores)
        credentials = replace(order.placement.credentials, token=self._token)
        with_token = order.model_copy(update={"placement": replace(order.placement, credentials=credentials)})
        self._owns_process_group = not dist.is_initialized()
        self.components = self._link.join(with_token, self._info.local_rank, self._store)

    def _complete(self, order: messages.Serve) -> messages.Serve:
        """Add what the coordinator cannot send, or cannot know: the secrets, and this host's own folders."""
        own = {
            "credentials": replace(new_credentials(self._cluster.tls), token=self._token),
            "parts_folder": self._parts or order.parts_folder,
            "scratch": self._cluster.scratch,
        }
        return order.model_copy(update=own)

    def _serve_host(self) -> None:
        try:
            with self._host_cleanup:
                self._host.run()
        except Exception as error:
            self._send(describe_failure(error, self._info.rank, self._host_name, is_script=False))

    def _send(self, message: Message) -> None:
        self._channel.send(message)

    def _receive(self, message: Message) -> None:
        match message:
            case messages.Finished() | messages.Failed():
                self._end(message)
            case messages.Closed():
                self._end(_failure("Rank 0 died: it was killed, ran out of memory, or crashed."))
            case messages.Start():
                with self._lock:
                    self._is_training = True
                self._link.receive(message)
            case messages.StoreReply() | messages.Stop():
                self._link.receive(message)
            case _:
                self._host.receive(message)

    def _watch(self, torchrun_pid: int) -> None:
        # Later than the coordinator gives up, which can name the host that is lost.
        limit = (1 + PATIENCE) / 2 * self._cluster.timeout
        while not self._has_outcome.wait(0.2):
            silence = self._channel.silent_seconds
            if os.getppid() != torchrun_pid:
                self._end(_failure("torchrun has ended."))
            elif silence > limit:
                self._end(_failure(f"Lost rank 0: nothing has come from it for {silence:.0f} seconds. Check its link."))

    def _end(self, outcome: messages.Finished | messages.Failed) -> None:
        """Take the job's outcome; only the first counts. A failure during training ends this process at once."""
        with self._lock:
            if self._outcome:
                return
            self._outcome = outcome
            if isinstance(outcome, messages.Failed) and self._is_training:
                self._stop_host()
                exit_at_once(outcome)
        self._has_outcome.set()
        if isinstance(outcome, messages.Failed):
            self._link.end(Failure(outcome))
        else:
            self._link.end(ClusterError("The job has ended, because another rank left it. See that one's output."))

    def _finish(self, exit_code: int) -> None:
        """Wait for the outcome, since other ranks may need this host's server. `_watch` ends a wait in vain."""
        import torch.distributed as dist

        self._send(messages.Exit(rank=self._info.rank, code=exit_code))
        if not self._has_outcome.wait(self.wait_limit):
            print(
                f"graphshard: rank {self._info.rank} ended without closing its job, and has waited "
                f"{self.wait_limit:g} seconds for the others. It leaves now, with any server that it runs. To wait "
                "for them, write `with gs.connect(...) as job:`.",
                file=sys.stderr,
            )
            self._send(messages.Leaving(rank=self._info.rank))
            self._has_outcome.wait(_CLEANUP_SECONDS)
        elif isinstance(self._outcome, messages.Finished) and self._owns_process_group and dist.is_initialized():
            dist.destroy_process_group()

    def _stop_host(self) -> None:
        """End the graph server, and remove the scratch folder."""
        if self._host_thread.is_alive():
            self._host.receive(messages.Closed())
            self._host_thread.join(_CLEANUP_SECONDS)

    def _close(self) -> None:
        if hasattr(self, "components"):
            self.components.client.close()
        if self._leader:
            self._leader.wait(_CLEANUP_SECONDS)
        self._stop_host()
        self._channel.close(wait=1)
        with suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)


class _RankHostServer(HostServer):
    """A host server that first passes its order to serve through `complete`."""

    def __init__(
        self,
        send: Callable[[Message], object],
        cleanup: ExitStack,
        complete: Callable[[messages.Serve], messages.Serve],
    ) -> None:
        super().__init__(send, cleanup)
        self._complete = complete

    def _handle(self, order: Message | None) -> None:
        super()._handle(self._complete(order) if isinstance(order, messages.Serve) else order)


def exit_at_once(failure: messages.Failed) -> NoReturn:
    """Print `failure` and end this process with its code, from any thread or from an exit handler."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"graphshard: {failure.text}", file=sys.stderr, flush=True)
    os._exit(failure.exit_code)


def _failure(text: str) -> messages.Failed:
    return messages.Failed(text=text, exit_code=1)


def _exit_code_of(error: BaseException | None) -> int:
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        return getattr(error, "exit_code", 1)
    if isinstance(error.code, int | None):
        return error.code or 0
    return 1


def _newest_checkpoint(run: Path | None) -> int:
    if not run:
        return 0
    manifests = run.glob(f"{checkpoint_index.FOLDER}/*/{checkpoint_index.MANIFEST}")
    return max((int(path.parent.name) for path in manifests if path.parent.name.isdecimal()), default=0)


@contextmanager
def _setting_on_stop_signals(event: threading.Event) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # signals are then the caller's business
        yield
        return
    before = {number: signal.signal(number, lambda *_: event.set()) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
