"""`graphshard slurm`."""

import re
import shlex
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import typer

from graphshard.errors import ClusterError, InputError

_SETUP_MARK = "# Set-up lines go here, such as `module load` or `source .venv/bin/activate`.\n"
# sbatch has no quoting that is safe for any text, so a directive's value is limited to what needs none.
_DIRECTIVE_VALUE = re.compile(r"[\w.:,+=/@%-]+", re.ASCII)


Template = Literal["partition", "partition-train", "train", "predict", "launch"]


def slurm(
    command: Annotated[Template, typer.Argument(help="The command that the job runs.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="-- ARGS...", help="That command's arguments.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="Nodes. Default: 2, or 1 for partition.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="GPUs on each node.")] = None,
    cpus: Annotated[int | None, typer.Option(min=1, help="CPUs on each node. Default: the whole node.")] = None,
    memory: Annotated[str | None, typer.Option(help="Memory on each node. Default: all of it.")] = None,
    time: Annotated[str | None, typer.Option(help="The time limit, as sbatch takes it.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to charge.")] = None,
    queue: Annotated[str | None, typer.Option(help="SLURM's partition.")] = None,
    setup: Annotated[list[str] | None, typer.Option(help="A shell line to run first. May be repeated.")] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Hand the script to sbatch instead of printing it.")] = False,
) -> None:
    """Fill in a SLURM job script, and print or submit it."""
    if command == "partition" and gpus:
        raise InputError("Partitioning uses no GPU. Drop --gpus, or use partition-train to train in the same job.")
    if command == "partition-train" and arguments and "--" not in arguments:
        raise InputError("Give both commands' arguments: graphshard slurm partition-train -- PARTITION... -- TRAIN...")
    if submit and not arguments:
        raise InputError(f"Give the job its arguments: graphshard slurm {command} --submit -- ARGS")
    directives = {
        "nodes": nodes,
        "gpus-per-node": gpus or None,
        "cpus-per-task": cpus,
        "mem": memory,
        "time": time,
        "account": account,
        "partition": queue,
    }
    given = {name: str(value) for name, value in directives.items() if value is not None}
    script = fill(command, given, setup or [], arguments or [])
    if not submit:
        print(script, end="")
        return
    try:
        status = subprocess.run(["sbatch"], input=script, text=True, timeout=300).returncode
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"Cannot run sbatch: {error}. Submit from a SLURM login node.") from None
    if status:
        raise InputError("sbatch refused the job, for the reason above.")


def fill(command: str, directives: dict[str, str], setup: list[str], arguments: list[str]) -> str:
    template = "train" if command == "launch" else command
    script = (files("graphshard") / "deploy" / "slurm" / f"{template}.sbatch").read_text()
    script = re.sub(rf"(graphshard[ -]){template}\b", rf"\g<1>{command}", script)
    for name, value in directives.items():
        if not _DIRECTIVE_VALUE.fullmatch(value):
            raise InputError(f"{value!r} cannot be the job's {name}: use only letters, digits and . : , + = / @ % - _")
        script = re.sub(rf"^#+SBATCH --{name}=.*$", f"#SBATCH --{name}={value}", script, count=1, flags=re.MULTILINE)
    if "cpus-per-task" in directives:
        script = script.replace("#SBATCH --exclusive\n", "")
    # The environment that wrote the script is the one meant, unless a set-up line activates another.
    lines = [f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"', *setup]
    if arguments:
        lines.append(f"set -- {shlex.join(arguments)}")
    return script.replace(_SETUP_MARK, "\n".join(lines) + "\n")
