"""The flags of `graphshard endpoint`."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from graphshard.common.settings import Settings, parse_size

Unknown = Literal["error", "skip", "new"]


def _check_size(text: str) -> str:
    if not parse_size(text):
        raise ValueError("the size must be above 0")
    return text


class ModelFlags(Settings):
    """What to load. Every path is followed anew on SIGHUP."""

    graph: Path | None = Field(None, description="Other parts than those that the run was trained on.")
    servers: Path | None = Field(None, description="The file of `serve --out`. No part is then needed here.")
    unknown: Unknown = Field("error", description="What to do with an ID that nothing describes.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where the model runs.")
    model: str | None = Field(None, description="FILE.py:Class, if your model's file has moved.")
    checkpoints: str | None = Field(None, description="Their folder or URL, if they have moved.")


class NetworkFlags(Settings):
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on. 0.0.0.0 is every one.")
    port: int = Field(8000, ge=0, le=65_535, description="0 takes any free one.")
    tls_cert: Path | None = Field(None, description="Serve HTTPS with this certificate chain, in PEM.")
    tls_key: Path | None = Field(None, description="Its private key, if that is not in the same file.")

    @model_validator(mode="after")
    def _check(self) -> "NetworkFlags":
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        return self


class Limits(Settings):
    max_body: Annotated[str, AfterValidator(_check_size)] = Field("1M", description="The size of a request's body.")
    max_ids: int = Field(1000, ge=1, description="IDs or pairs in a request.")
    max_queue: int = Field(256, ge=1, description="Requests that are being read, waiting or being scored.")
    max_kept: int = Field(1_000_000, ge=0, description="Rows that POST /rows may keep.")
    timeout: float = Field(30, ge=1, le=86_400, description="Seconds in which a request is read and answered.")

    @cached_property
    def body_bytes(self) -> int:
        return parse_size(self.max_body)


class EndpointConfig(ModelFlags, NetworkFlags, Limits):
    """All of the flags."""
