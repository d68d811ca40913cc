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
