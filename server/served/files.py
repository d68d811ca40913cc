"""The files that say where running servers are: the one that `serve` writes, and each host's list of the others."""

from pathlib import Path

import pydantic

from graphshard.common.files import write_atomically
from graphshard.errors import InputError
from graphshard.partition.store.manifest import Manifest
from graphshard.server.rpc.peer import Endpoint, Peer
from graphshard.server.rpc.wire import Credentials

_OTHER_HOSTS_FILE = "other-hosts.json"


class RunningServers(pydantic.BaseModel):
    """What a client with no part needs of the file of `serve --out`."""

    token: str = pydantic.Field(repr=False)
    certificate: str
    endpoints: list[Endpoint]
    manifest: Manifest

    @classmethod
    def read(cls, path: Path) -> "RunningServers":
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, pydantic.ValidationError):
            raise InputError(f"Cannot read servers from {path}. It is there while `serve --out` runs.") from None

    def peers(self, timeout: float) -> list[Peer]:
        credentials = Credentials(self.token, self.certificate)
        return [Peer(endpoint, credentials, self.manifest.fingerprint, timeout) for endpoint in self.endpoints]


class OtherHosts(pydantic.BaseModel):
    """The only servers that a server may call. Its own host writes this, so no request can name an address."""

    endpoints: list[Endpoint]
    certificates: str
    timeout: float

    @classmethod
    def read(cls, scratch: Path) -> "OtherHosts":
        return cls.model_validate_json((scratch / _OTHER_HOSTS_FILE).read_bytes())

    def write(self, scratch: Path) -> None:
        write_atomically(scratch / _OTHER_HOSTS_FILE, self.model_dump_json())

    def peers(self, token: str, fingerprint: str) -> list[Peer]:
        credentials = Credentials(token, self.certificates)
        return [Peer(endpoint, credentials, fingerprint, self.timeout) for endpoint in self.endpoints]
