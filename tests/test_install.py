"""The committed project, installed outside the checkout with nothing but its declared dependencies."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest

from tests.support import ROOT, words

pytestmark = [pytest.mark.install, pytest.mark.timeout(2400)]
PYTHON_WITHOUT_DGL = os.environ.get("GRAPHSHARD_TEST_PYTHON_313")


def run(folder, *command, status=0):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL"))}
    environment["PATH"] = f"{folder / 'env/bin'}:{os.defpath}"
    done = subprocess.run(words(*command), cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout + done.stderr


def wheel(folder):
    run(folder, "git clone --quiet", ROOT, "clone")
    run(folder, [sys.executable], "-m build --outdir dist clone")  # by way of the sdist
    shutil.rmtree(folder / "clone")
    return next(folder.glob("dist/*.whl"))


def git_url(folder):
    return [f"git+{ROOT.as_uri()}"]


def install_and_try(folder, python, source):
    here = partial(run, folder)
    here([python], "-m venv env")
    here("pip install --quiet --no-compile --constraint", ROOT / "constraints.txt", source(folder))
    assert str(folder) in here("python -c", ["import graphshard.trainer.run.store as m; print(m.__file__)"])
    assert "Wrote 20,000 rows" in here("graphshard demo --out demo")
    assert "--undirected" in here("partition --help")
    assert "#SBATCH --nodes=3" in here("graphshard slurm train --nodes 3 -- parts --out run")
    return here


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_works(tmp_path, source):
    here = install_and_try(tmp_path, sys.executable, source)
    example = shutil.copy(ROOT / "examples/dgl_sage.py", tmp_path)
    printed = here("graphshard launch demo/parts --local-hosts 2 --out run --device cpu --", [example])
    assert float(printed.split()[-1]) > 0.8


@pytest.mark.skipif(not PYTHON_WITHOUT_DGL, reason="set GRAPHSHARD_TEST_PYTHON_313 to a Python 3.13")
def test_without_dgl_the_demo_works_and_blocks_say_why_not(tmp_path):
    here = install_and_try(tmp_path, PYTHON_WITHOUT_DGL, wheel)
    script = "import graphshard as gs\nnext(iter(gs.NodeLoader(gs.connect(), fanout=[2]))).dgl_blocks()\n"
    (tmp_path / "blocks.py").write_text(script)
    printed = here("graphshard launch demo/parts -- blocks.py", status=2)
    assert printed.startswith("graphshard: This needs DGL") and "Python 3.12 and older" in printed
