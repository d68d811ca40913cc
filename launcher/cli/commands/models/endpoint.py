"""`graphshard endpoint`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from graphshard.errors import InputError
from graphshard.launcher.cli.flags import with_flags
from graphshard.launcher.endpoint.config import EndpointConfig, Limits, ModelFlags, NetworkFlags
from graphshard.launcher.workflows.settings import settings_from

_EXTRA = ("fastapi", "prometheus_client", "uvicorn")


@with_flags(model=ModelFlags, network=NetworkFlags, limits=Limits)
def endpoint(
    run: Annotated[Path, typer.Argument(help="The folder that `train` wrote, or a link to it.")], **flags: Any
) -> None:
    """Answer POST /predict over HTTP. SIGHUP loads the run again, and SIGTERM stops it."""
    config = settings_from(EndpointConfig, flags)
    if not all(map(find_spec, _EXTRA)):
        raise InputError("`endpoint` needs FastAPI and uvicorn. Run: pip install 'graphshard[endpoint]'")
    from graphshard.launcher.endpoint.serving import serve

    serve(run, config)
