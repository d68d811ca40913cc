"""`graphshard doctor`."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphshard.common.files import write_atomically
from graphshard.errors import ClusterError, GraphshardError, InputError
from graphshard.launcher.backends.choice import find_hosts, share_parts
from graphshard.launcher.backends.config import ClusterConfig, Host
from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.workflows.settings import settings_from

if TYPE_CHECKING:
    from graphshard.launcher.job.servers import Graph

_REPORT = Path("graphshard-self-test.json")


@with_flags(cluster=ClusterConfig)
def doctor(
    parts: Annotated[Path | None, typer.Argument(help="Also check that each host has its parts.")] = None,
    self_test: Annotated[
        bool, typer.Option(help="Also train small jobs there, hold them to a CPU's results, and time the links.")
    ] = False,
    out: Annotated[Path | None, typer.Option(help=f"The self-test's report. Default: {_REPORT}.")] = None,
    **flags: Any,
) -> None:
    """Check versions, GPUs, DGL, parts and links on every host. Takes a job's own cluster flags."""
    from graphshard.launcher.job.servers import Graph

    config = settings_from(ClusterConfig, flags)
    graph = Graph.at(parts) if parts else None
    if out and not self_test:
        raise InputError("--out names the report of --self-test. Give both.")
    if self_test and config.servers:
        raise InputError("--self-test starts servers of its own. Drop --servers.")
    if self_test:
        _check_and_test(config, graph, out or _REPORT)
    else:
        _check(config, graph, {})
    print("All is well.")


def _check_and_test(config: ClusterConfig, graph: "Graph | None", out: Path) -> None:
    from graphshard.launcher.cli.self_test import run_self_test

    report: dict[str, Any] = {"flags": config.model_dump(mode="json", exclude={"env", "ssh"}, exclude_unset=True)}
    try:
        _check(config, graph, report)
        wrong = run_self_test(config, report)
        if wrong:
            raise ClusterError(f"These jobs gave wrong results: {'; '.join(wrong)}. Do not train on this cluster.")
    except GraphshardError as error:
        report["error"] = str(error)
        raise
    finally:
        write_atomically(out, json.dumps(report, indent=1))
        print(f"Wrote {out}. Attach it to a bug report; it names your hosts.")


@dataclass
class _HostCheck:
    lines: list[str] = field(default_factory=list)  # to print
    is_fit: bool = True
    torch_version: str = ""


def _check(config: ClusterConfig, graph: "Graph | None", report: dict[str, Any]) -> None:
    """Print what each host has, and add it to `report`. Raises if a job could not run."""
    from graphshard.launcher.job.signals import handling_signals

    hosts = find_hosts(config, graph.holders if graph else None)
    shares = share_parts(len(graph.manifest.parts) if graph else 0, len(hosts))
    alone = config.model_copy(update={"interface": None})
    # Each host by itself first, so that one that is broken does not hide the others.
    with ThreadPoolExecutor(8) as pool:
        checks = list(pool.map(lambda host, parts: _check_host(host, parts, graph, alone), hosts, shares))
    report["hosts"] = [[host.name, *check.lines] for host, check in zip(hosts, checks, strict=True)]
    for lines in report["hosts"]:
        print("\n  ".join(lines))

    problems = sum(not check.is_fit for check in checks)
    versions = {check.torch_version for check in checks if check.torch_version}
    if len(versions) > 1:
        print(f"PROBLEM: the hosts have different versions of torch: {', '.join(sorted(versions))}.")
        problems += 1
    if problems:
        raise ClusterError(f"Found {problems} problem(s).")
    with handling_signals():
        report["cluster"] = _check_links(hosts, shares, graph, config)
    print("\n".join(report["cluster"]))


def _check_host(host: Host, parts: tuple[int, ...], graph: "Graph | None", config: ClusterConfig) -> _HostCheck:
    from graphshard.launcher.job.agents import AgentFleet
    from graphshard.launcher.job.servers import bring_up
    from graphshard.launcher.protocol.messages import Diagnose, Diagnosed
    from graphshard.server.rpc.peer import describe_parts

    check = _HostCheck()
    try:
        with AgentFleet([host], [parts], config, lambda *_: None) as fleet:
            (facts,) = fleet.start(count_gpus=False)
            check.lines.append(f"graphshard {facts.version}, Python {facts.python}, {facts.cores} core(s)")
            fleet.send(0, Diagnose())
            (found,) = fleet.gather(Diagnosed)
            check.torch_version = found.torch.partition("+")[0]
            check.lines.append(f"torch {found.torch}, GPUs: {', '.join(gpu.name for gpu in found.gpus) or 'none'}")
            check.lines.append(f"DGL {found.dgl}" if found.dgl else f"Note: {found.dgl_problem}")
            if graph and not config.servers:
                bring_up(fleet, [facts], graph, config)
                check.lines.append(f"has {describe_parts(parts)}")
    except GraphshardError as error:
        check.lines.append(f"PROBLEM: {error}")
        check.is_fit = False
    return check


def _check_links(
    hosts: list[Host], parts: list[tuple[int, ...]], graph: "Graph | None", config: ClusterConfig
) -> list[str]:
    """Bring up all hosts together, as a job would. Returns the lines to print."""
    from graphshard.launcher.job.agents import AgentFleet
    from graphshard.launcher.job.devices import plan_devices
    from graphshard.launcher.job.servers import bring_up

    with AgentFleet(hosts, parts, config, lambda *_: None) as fleet:
        descriptions = fleet.start(count_gpus=config.device != "cpu")
        devices = plan_devices(fleet.names, descriptions, config)
        servers = bring_up(fleet, descriptions, graph, config, config.servers)
    reached = ", ".join(f"{address.ip} ({address.interface})" for address in servers.addresses)
    return [f"Every host reaches every other, at {reached}.", f"A job would run {devices.summary}", *devices.remarks]
