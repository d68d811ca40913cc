"""Chooses the address on which each host serves the others. Hostnames are only a hint: many mean 127.0.1.1."""

import os
import socket
from contextlib import suppress
from ipaddress import IPv4Interface
from pathlib import Path
from typing import NamedTuple

import psutil

from graphshard.errors import InputError


class Address(NamedTuple):
    interface: str
    ip: str
    netmask: str

    @property
    def parsed(self) -> IPv4Interface:
        return IPv4Interface(f"{self.ip}/{self.netmask}")


def own_addresses(resolve_name: bool) -> list[Address]:
    """This host's addresses, best first: the one that ssh came to, its name's, the default route's."""
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    addresses = [
        Address(name, entry.address, entry.netmask or "32")
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and is_up.get(name.partition(":")[0], True)
    ]
    reached_at, named, routed = os.environ.get("SSH_CONNECTION", "").split()[2:3], "", []
    if resolve_name and not reached_at:
        with suppress(OSError):
            named = socket.gethostbyname(socket.gethostname())
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        routed = [route[0] for route in routes if route[1] == "00000000"]
    return sorted(addresses, key=lambda a: (a.ip not in reached_at, a.ip != named, a.interface not in routed))


def choose_addresses(
    names: list[str], offers: list[list[Address]], interface: str | None, one_machine: bool
) -> list[Address]:
    """`one_machine` says that all hosts share a loopback interface, which is then the default."""
    usable = []
    for name, offer in zip(names, offers, strict=True):
        fitting = [a for a in offer if (a.interface == interface if interface else a.parsed.is_loopback == one_machine)]
        if not fitting:
            wanted = f"interface {interface!r}" if interface else "network interface"
            has = ", ".join(f"{address.interface} ({address.ip})" for address in offer)
            raise InputError(
                f"Host {name} has no {wanted} with an IPv4 address. It has {has}: choose with --interface."
            )
        if fitting[0].parsed.is_loopback and not one_machine:
            raise InputError(f"Other hosts cannot reach host {name} on {interface}. Choose another --interface.")
        usable.append(fitting)

    # Prefer a network that every host is on, each with an address of its own: docker0 is not one.
    for network in (address.parsed.network for address in usable[-1]):
        chosen = [next((a for a in offer if a.parsed.network == network), None) for offer in usable]
        found = [address for address in chosen if address]
        if len(found) == len(names) and (len({address.ip for address in found}) > 1 or one_machine):
            return found
    return [offer[0] for offer in usable]
