"""What only rank 0 does: it checks that the ranks make one job, and runs the coordinator in a thread."""

import hmac
import secrets
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from graphshard.errors import GraphshardError, InputError
from graphshard.launcher.backends.addresses import choose_addresses
from graphshard.launcher.backends.choice import share_parts
from graphshard.launcher.backends.config import JobConfig
from graphshard.launcher.host.programs import describe_failure
from graphshard.launcher.job.coordinator import Coordinator
from graphshard.launcher.job.program import Program
from graphshard.launcher.job.servers import Graph
from graphshard.launcher.protocol.failures import report_of
from graphshard.launcher.protocol.messages import Failed, Finished
from graphshard.launcher.report.display import Display
from graphshard.launcher.torchrun.fleet import Entrance, RankFleet, RankLeft
from graphshard.launcher.torchrun.rendezvous import Hello, Welcome
from graphshard.launcher.torchrun.tokens import HOW_TO_MAKE_ONE, TOKEN_VARIABLE, given_token, proof


class Leader:
    def __init__(self, graph: Graph | None, cluster: JobConfig, program: Program) -> None:
        self._graph = graph
        self._cluster = cluster
        self._program = program
        self._cleanup = ExitStack()
        self._thread: threading.Thread | None = None

    def start(self, attempt: str, hellos: list[Hello]) -> Welcome:
        """Start the coordinator for the ranks that sent `hellos`. Returns where it listens, or else what is wrong."""
        try:
            return self._start(attempt, hellos)
        except GraphshardError as error:
            return Welcome(attempt=attempt, failed=report_of(error))

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _start(self, attempt: str, hellos: list[Hello]) -> Welcome:
        require_one_job(hellos, shares_checkpoints=bool(self._program.checkpoints))
        trainers_per_host = hellos[0].trainers_per_host
        hosts = hellos[::trainers_per_host]
        names = _distinct([host.host_name for host in hosts])
        addresses = choose_addresses(names, [host.network for host in hosts], self._cluster.interface)
        display = Display(names, self._program.log_folder)

        token = given_token()
        token_file = None
        if not token:
            token = secrets.token_urlsafe(32)
            token_file = self._write_privately(token)
        entrance = Entrance(addresses[0].ip, token, attempt)
        self._cleanup.callback(entrance.close)

        # Each rank applies its own --env, which may hold secrets.
        cluster = self._cluster.model_copy(update={"trainers_per_host": trainers_per_host, "env": {}})
        parts = share_parts(self._program.part_count(self._graph), len(names))
        fleet = RankFleet(entrance, names, parts, cluster, display.hear)
        coordinator = Coordinator(fleet, cluster, self._program, display, threading.Event())
        self._thread = threading.Thread(target=self._coordinate, args=(coordinator, fleet, display), daemon=True)
        self._thread.start()
        return Welcome(attempt=attempt, coordinator=entrance.address, host_names=names, token_file=token_file)

    def _write_privately(self, token: str) -> Path:
        """Put the token in a folder that only this user can open, for the other ranks of this host."""
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="graphshard-token-"))
        path = Path(folder) / "token"
        path.write_text(token)
        return path

    def _coordinate(self, coordinator: Coordinator, fleet: RankFleet, display: Display) -> None:
        outcome: Finished | Failed = Finished()
        try:
            with self._cleanup, display:
                coordinator.run(self._graph)
        except RankLeft:
            pass
        except GraphshardError as error:
            outcome = report_of(error)
        except BaseException as error:
            outcome = describe_failure(error, 0, fleet.names[0], is_script=False)
        fleet.end(outcome)


def require_one_job(hellos: list[Hello], shares_checkpoints: bool) -> None:
    """Raise unless all ranks agree on the job's shape and token, and rank 0 has the newest checkpoint."""
    first = hellos[0]
    has_several_hosts = len(hellos) > first.trainers_per_host
    for rank, hello in enumerate(hellos):
        place = f"Rank {rank} on host {hello.host_name}"
        if hello.trainers_per_host != first.trainers_per_host:
            raise InputError(
                f"{place} is one of {hello.trainers_per_host} there, and rank 0 one of {first.trainers_per_host}. "
                "Give every host the same --nproc-per-node."
            )
        if has_several_hosts and not hello.token_proof:
            raise InputError(
                f"{place} has no {TOKEN_VARIABLE}, which a job on several hosts needs under torchrun. "
                f"{HOW_TO_MAKE_ONE}, and set the same on every host."
            )
        if not hmac.compare_digest(hello.token_proof, proof(given_token(), hello.nonce)):
            raise InputError(f"{place} has another {TOKEN_VARIABLE} than rank 0. Set the same on every host.")
        if hello.newest_checkpoint > first.newest_checkpoint and not shares_checkpoints:
            raise InputError(
                f"{place} has a newer checkpoint in its run folder than rank 0, which keeps the run. Put the run on "
                "a shared disk; or give that host --node-rank 0, which only torchrun's static rendezvous obeys."
            )


def _distinct(names: list[str]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name}-{host}" for host, name in enumerate(names)]
