"""Chooses a job's back end, and shares the parts among its hosts."""

import sys

from graphshard.common.lifetime import module_command
from graphshard.errors import InputError
from graphshard.launcher.backends.config import Backend, Host, Reach
from graphshard.launcher.backends.slurm import slurm_hosts
from graphshard.launcher.backends.ssh import over_ssh, parse_entry, ssh_hosts
from graphshard.partition.store.holders import HOLDERS_NAME, Holder, Holders
from graphshard.partition.store.holders import share_parts as share_parts


def local_hosts(config: Reach, agent: list[str]) -> list[Host]:
    return [Host(f"local-{index}", agent, is_local=True) for index in range(config.local_hosts or 1)]


BACKENDS: tuple[Backend, ...] = (ssh_hosts, slurm_hosts, local_hosts)  # the first that returns hosts is used


def find_hosts(config: Reach, holders: Holders | None = None) -> list[Host]:
    """The job's hosts, each with the command that starts its agent.

    If they are the `holders` of the parts, they come in that order, so that each gets the parts that it has.
    """
    answers = (backend(config, _agent(config)) for backend in BACKENDS)
    hosts = next(hosts for hosts in answers if hosts)
    order = [holder.name for holder in holders.hosts] if holders else []
    if sorted(order) == sorted(host.name for host in hosts) and len(set(order)) == len(order):
        return sorted(hosts, key=lambda host: order.index(host.name))
    return hosts


def host_of(holder: Holder, hosts: list[Host], config: Reach) -> Host:
    """The host that has some parts: one of the job's `hosts`, or else over ssh, as when it cut them."""
    for host in hosts:
        if host.name == holder.name:
            return host
    if holder.login:
        return over_ssh([parse_entry(holder.login, HOLDERS_NAME)], config, _agent(config))[0]
    raise InputError(
        f"Some parts are only on host {holder.name}, which cut them and is not among these hosts. Add it, as with "
        "sbatch's --nodelist or with --hosts, or copy its parts to a shared disk."
    )


def _agent(config: Reach) -> list[str]:
    return module_command("graphshard.launcher.host.agent", python=config.python or sys.executable)
