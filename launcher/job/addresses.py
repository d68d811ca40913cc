"""Chooses the address on which each host serves the others. Hostnames are only a hint: many mean 127.0.1.1."""

from graphshard.errors import InputError
from graphshard.launcher.protocol.messages import Address


def choose_addresses(
    names: list[str], offers: list[list[Address]], interface: str | None, one_machine: bool
) -> list[Address]:
    """One address for each host, from its `offers`. If all hosts are on `one_machine`, the default is loopback."""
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
