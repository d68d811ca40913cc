"""`graphshard kubernetes`."""

import re
import secrets
from importlib.resources import files
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import typer
import yaml

from graphshard.errors import InputError
from graphshard.launcher.cli.commands import add_command

_LABEL = r"[a-z]([a-z0-9-]{0,50}[a-z0-9])?"  # a pod's host name adds its index, and may have 63 characters
_SUBDOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_NAMESPACE = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_OBJECT_NAME = "an object's name: small letters, digits, dots and hyphens"
_QUANTITY = r"\d+(\.\d+)?([KMGT]i|[kMGT])"

Command = Literal["partition", "train", "predict", "launch"]


def kubernetes(
    command: Annotated[Command, typer.Argument(help="The command that the pods run.")],
    arguments: Annotated[list[str], typer.Argument(metavar="-- ARGS...", help="Its arguments. Paths are the pods'.")],
    image: Annotated[str, typer.Option(help="An image built from deploy/kubernetes/Dockerfile.")],
    volume: Annotated[str, typer.Option(help="The claim of a volume that all pods can mount, with the parts.")],
    name: Annotated[str, typer.Option(help="Of the Job, its Service and its Secret.")] = "graphshard",
    namespace: Annotated[str | None, typer.Option(help="Default: kubectl's current one.")] = None,
    nodes: Annotated[int, typer.Option(min=1, max=100_000, help="Pods, each of which is one host.")] = 2,
    gpus: Annotated[int, typer.Option(min=0, max=256, help="GPUs, and so trainers, in each pod.")] = 0,
    cpus: Annotated[int | None, typer.Option(min=1, help="CPUs for each pod.")] = None,
    memory: Annotated[str | None, typer.Option(help="Memory for each pod, such as 64Gi.")] = None,
    mount: Annotated[str, typer.Option(help="Where the volume is in a pod. It is the working folder.")] = "/data",
    restarts: Annotated[int, typer.Option(min=0, max=10_000, help="How often the pods may fail and resume.")] = 10,
    secret: Annotated[
        list[str] | None, typer.Option(help="A Secret whose keys become variables, as for S3. May be repeated.")
    ] = None,
) -> None:
    """Print a manifest that runs a job under torchrun, for `kubectl apply`."""
    secrets_to_mount = secret or []
    _require("--name", name, _LABEL, "up to 52 small letters, digits and hyphens, starting with a letter")
    _require("--namespace", namespace, _NAMESPACE, "small letters, digits and hyphens")
    _require("--volume", volume, _SUBDOMAIN, _OBJECT_NAME)
    for secret_name in secrets_to_mount:
        _require("--secret", secret_name, _SUBDOMAIN, _OBJECT_NAME)
    _require("--image", image, r"[\w][\w./:@-]*", "a name like registry.example/graphshard:1")
    _require("--memory", memory, _QUANTITY, "a size like 64Gi")
    if not mount.startswith("/") or ":" in mount or str(PurePosixPath(mount)) in ("/", "/tmp", "/dev/shm"):
        raise InputError(f"--mount must be an absolute path of its own, like /data, not {mount!r}.")
    pod_arguments = _pod_arguments(command, arguments, gpus)

    template = files("graphshard") / "deploy" / "kubernetes" / "job.yaml"
    service, job = yaml.safe_load_all(template.read_text())
    token = _new_token()
    for item in (token, service, job):
        item["metadata"] = {"name": name, "namespace": namespace} if namespace else {"name": name}
    service["spec"]["selector"] = dict.fromkeys(service["spec"]["selector"], name)
    job["spec"] |= {"completions": nodes, "parallelism": nodes, "backoffLimitPerIndex": restarts}

    pod = job["spec"]["template"]["spec"]
    pod["subdomain"] = name
    pod["volumes"][0]["persistentVolumeClaim"]["claimName"] = volume

    (container,) = pod["containers"]
    torchrun_flags = {"--nnodes": nodes, "--nproc-per-node": max(gpus, 1), "--master-addr": f"{name}-0.{name}"}
    container["command"] = [_with_value(word, torchrun_flags) for word in container["command"]]
    # Kubernetes expands $(NAME) and then torchrun $name, and each turns $$ into $.
    container["args"] = [word.replace("$", "$$$$") for word in pod_arguments]
    container["image"] = image
    container["workingDir"] = mount
    container["volumeMounts"][0]["mountPath"] = mount
    container["env"][0]["valueFrom"]["secretKeyRef"]["name"] = name
    limits = {"nvidia.com/gpu": gpus, "cpu": cpus, "memory": memory}
    container["resources"]["limits"] = {resource: amount for resource, amount in limits.items() if amount}
    if secrets_to_mount:
        container["envFrom"] = [{"secretRef": {"name": secret_name}} for secret_name in secrets_to_mount]
    print(yaml.dump_all([token, service, job], Dumper=_Dumper, sort_keys=False), end="")


def _new_token() -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {},
        "immutable": True,
        "stringData": {"token": secrets.token_urlsafe(32)},
    }


class _Dumper(yaml.SafeDumper):
    """Quotes text that kubectl might take for a number or a switch, such as 1e-3 or `n`, and PyYAML would not."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[A-Za-z/][\w./-]+|--?[a-z][\w=.-]*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def _with_value(word: str, values: dict[str, Any]) -> str:
    flag = word.partition("=")[0]
    return f"{flag}={values[flag]}" if flag in values else word


def _require(flag: str, value: str | None, pattern: str, wanted: str) -> None:
    if value is not None and not re.fullmatch(pattern, value, re.ASCII):
        raise InputError(f"{flag} must be {wanted}, not {value!r}.")


def _pod_arguments(command: str, arguments: list[str], gpus: int) -> list[str]:
    """The arguments of `graphshard` in a pod. Refuses here what every pod would refuse at every restart."""
    from graphshard.launcher.backends.config import CutConfig
    from graphshard.launcher.torchrun.environment import require_no_launcher_flags
    from graphshard.launcher.workflows.settings import TrainFlags, settings_from
    from graphshard.partition.config.options import AllOptions

    app = typer.Typer(add_completion=False)
    add_command(app, command)
    parsed = typer.main.get_command(app).make_context(f"graphshard {command}", list(arguments)).params
    flags = {name: list(value) if isinstance(value, tuple) else value for name, value in parsed.items()}
    if command == "partition":
        if gpus:
            raise InputError("Partitioning uses no GPU. Drop --gpus.")
        cluster = settings_from(CutConfig, {name: flags.get(name) for name in CutConfig.model_fields})
        require_no_launcher_flags(cluster.as_job())
        settings_from(AllOptions, {name: flags.get(name) for name in AllOptions.model_fields})
        return [command, *arguments]
    settings = settings_from(TrainFlags, {name: flags.get(name) for name in TrainFlags.model_fields})
    require_no_launcher_flags(settings)

    if settings.device == "cuda" and not gpus:
        raise InputError("--device cuda needs GPUs in the pods. Give --gpus N, before the --.")
    if gpus and settings.device != "cuda" and "device" in settings.model_fields_set:
        raise InputError(f"With --device {settings.device}, the pods' GPUs could stay idle. Drop it, or drop --gpus.")
    if gpus and settings.device != "cuda":
        return [command, "--device=cuda", *arguments]  # so that a pod that cannot use its GPUs fails
    return [command, *arguments]
