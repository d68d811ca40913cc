"""hosts.json: which host has each part. It stands beside a manifest whose folder lacks some of the parts."""

from pathlib import Path

import pydantic

from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest, read_manifest

HOLDERS_NAME = "hosts.json"


class Holder(pydantic.BaseModel):
    name: str
    login: str | None = None  # its line in the hosts file, if it was reached over ssh
    parts: tuple[int, ...] = ()


class Holders(pydantic.BaseModel):
    folder: Path  # where the hosts have their parts; it may start with ~
    hosts: list[Holder]

    def of(self, part: int) -> Holder | None:
        return next((host for host in self.hosts if part in host.parts), None)


def share_parts(parts: int, hosts: int) -> list[tuple[int, ...]]:
    """Consecutive parts for each host, in cutting as in training. With more hosts than parts, the last get none."""
    bounds = [host * (parts // hosts) + min(host, parts % hosts) for host in range(hosts + 1)]
    return [tuple(range(bounds[host], bounds[host + 1])) for host in range(hosts)]


def read_holders(folder: Path) -> Holders | None:
    """The hosts that cut the parts of `folder`, or None if all were written there."""
    path = folder / HOLDERS_NAME
    try:
        return Holders.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        raise InputError(f"Cannot read {path}. Delete it, and run on the hosts that cut the parts, in order.") from None


def partial_folder(out: Path) -> Path:
    """The hidden folder beside `out` in which its parts are built."""
    target = out.resolve()
    return target.with_name(f".{target.name}.partial")


def ready_folder(out: Path) -> Path:
    """Where whole parts wait to become `out`. They stay there on a host that is killed at that moment."""
    return partial_folder(out) / "ready"


def staged_folder(stage: Path, manifest: Manifest) -> Path:
    """Where a host keeps its parts of this graph under --stage."""
    return stage / manifest.fingerprint[:16]


def folder_with(folders: list[Path], fingerprint: str, parts: tuple[int, ...]) -> Path | None:
    """The first of `folders` on this machine that has these parts of the graph with this fingerprint."""
    for given in folders:
        for folder in (given.expanduser(), ready_folder(given.expanduser())):
            try:
                manifest = read_manifest(folder, fingerprint)
            except InputError:
                continue
            if all((folder / manifest.parts[part].folder).is_dir() for part in parts):
                return folder
    return None


def where_to_find(holders: Holders, parts: tuple[int, ...]) -> str:
    """Sentences that say which hosts have these parts, and how to get them."""
    names = [host.name for host in holders.hosts if set(host.parts) & set(parts)]
    return (
        f"`partition` left that on {', '.join(names)}, in {holders.folder}. Run on the hosts that cut the graph, "
        "or copy the parts, as a job's --stage DIR does."
    )
