"""The manual's commands run, and its flags and links exist."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

from graphshard.common.settings import validate
from graphshard.common.yaml_files import read_yaml
from graphshard.launcher.cli.main import build_app
from graphshard.partition.config.spec import GraphSpec
from tests.support import DATA, ROOT, cut, needs_data, result_of, table

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"])
TUTORIAL = ROOT / "docs/tutorial.md"
OTHER_PROGRAMS = {"--gpus-per-node", "--gpus-per-task", "--gpus-per-socket", "--ntasks-per-gpu", "--gres", "--gpu-bind"}
OTHER_PROGRAMS |= {"--hint", "--signal", "--workspace", "--only", "--rounds", "--against", "--no-kill"}
OTHER_PROGRAMS |= {"--nnodes", "--nproc-per-node", "--node-rank", "--master-addr"}
OTHER_PROGRAMS |= {"--rdzv-backend", "--rdzv-id", "--rdzv-endpoint", "--build-arg", "--jobs", "--trainers"}
OTHER_PROGRAMS |= {"--retry", "--retry-delay", "--retry-connrefused", "--from-literal"}


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def pages(chosen):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: str(page.relative_to(ROOT)))


def write_a_users_files(graph, folder):
    rows = np.arange(len(graph.x))
    (folder / "nodes.csv").write_text(table("id,label,split", rows, graph.label, graph.split))
    (folder / "edges.csv").write_text(table("src,dst", graph.src, graph.dst))
    (folder / "writes.csv").write_text(table("author,paper,position", rows % 50, rows, rows % 3))
    np.save(folder / "x.npy", graph.x)


def run_block(text, folder):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # PyPI's DGL has no CUDA
    done = subprocess.run(
        ["bash", "-ec", text], cwd=folder, env=environment, capture_output=True, text=True, timeout=380
    )
    assert done.returncode == 0, text + done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.manual
@needs_data
def test_the_tutorial_prints_what_it_shows(tmp_path):
    """But for the figures, and the bottleneck, which depend on the machine. `...` stands for anything."""
    shutil.copy(DATA / "formats/facebook_combined.txt.gz", tmp_path)
    found = [text for _, text in blocks(TUTORIAL, "sh", "text")]
    for commands, shown in zip(found[::2], found[1::2], strict=True):
        printed = run_block(commands, tmp_path)
        for line in (line for line in shown.splitlines() if "bottleneck" not in line):
            pattern = re.sub(r"\d[\d,]*", r"[\\d,]+", re.escape(line)).replace(re.escape("..."), ".*")
            assert re.search(f"^{pattern}$", printed, re.MULTILINE), f"{line}\n{printed}"
    assert result_of(tmp_path / "run")["test"]["hits@10"] == pytest.approx(0.59, abs=0.04)


@pytest.mark.manual
@pages([page for page in PAGES if blocks(page, "sh") and page != TUTORIAL])
def test_a_pages_commands_run(dgl, plain, tmp_path, page):
    """A block that starts with a file's name in a comment is that file."""
    write_a_users_files(plain, tmp_path)
    if "--out parts/" not in "".join(text for _, text in blocks(page, "sh")):
        files = {"edges": "edges.csv", "nodes": "nodes.csv", "features": "x.npy"}
        cut(None, tmp_path / "parts", 4, **{flag: str(tmp_path / name) for flag, name in files.items()})
    for language, text in blocks(page, "sh", "yaml", "python"):
        if language == "sh":
            run_block(text, tmp_path)
            for line in text.replace("\\\n", "").splitlines():
                assert all((tmp_path / name).exists() for name in re.findall(r"(?:--out|>) (\S+)", line)[-1:])
        elif name := re.match(r"# (\S+)\n", text):
            (tmp_path / name[1]).write_text(text)
        else:
            (tmp_path / "example.yaml").write_text(text)
            validate(GraphSpec, read_yaml(tmp_path / "example.yaml"), page)


@pytest.mark.manual
@needs_data
@pytest.mark.parametrize(
    ("guide", "metric", "least", "rows"),
    [
        ("formula1", "roc_auc", 0.68, 859),
        ("college-msg", "average_precision", 0.9, 2),
        ("bitcoin-otc", "roc_auc", 0.8, 2),
        ("movielens", "recall@10", 0.025, 6100),
        ("database", "roc_auc", 0.5, 59),
    ],
)
def test_a_guide_goes_from_raw_files_to_a_forecast(tmp_path, guide, metric, least, rows):
    """With two epochs. `make accuracy` runs them in full."""
    folder = shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("data"))
    (folder / "data").symlink_to(DATA)
    for _, text in blocks(ROOT / f"docs/guides/{guide}.md", "bash"):
        run_block(text.replace("--local-hosts 2", "--local-hosts 2 --epochs 2"), folder)
    assert result_of(folder / "run")["test"][metric] > least
    assert len((folder / "forecast.csv").read_text().splitlines()) == 1 + rows


@pages(PAGES)
def test_flags_exist(page):
    commands = typer.main.get_command(build_app()).commands
    flags = {
        name: {"--help", *(flag for p in c.params for flag in (*p.opts, *p.secondary_opts))}
        for name, c in commands.items()
    }
    named = r"(?<![\w-])--[a-z][a-z-]*(?![\w-])"
    assert set(re.findall(named, page.read_text())) <= OTHER_PROGRAMS.union(*flags.values())
    for _, text in blocks(page, "bash"):
        for command, rest in re.findall(r"^graphshard (\w+)(.*)", text, re.MULTILINE):
            assert set(re.findall(named, rest)) <= flags[command]


@pages(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
