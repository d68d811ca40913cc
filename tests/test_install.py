"""The committed project, installed outside the checkout with nothing but its declared dependencies."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT, words

pytestmark = [pytest.mark.install, pytest.mark.timeout(2400)]
PYTHON_WITHOUT_DGL = os.environ.get("GRAPHSHARD_TEST_PYTHON_313")


@pytest.fixture(autouse=True)
def remove_the_environment(tmp_path):
    yield
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # up to 5 GB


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


def install_and_try(folder, python):
    here = partial(run, folder)
    here([python], "-m venv env")
    here("pip install --quiet --no-compile --constraint", ROOT / "constraints.txt", wheel(folder))
    assert str(folder) in here("python -c", ["import graphshard.trainer.run.store as m; print(m.__file__)"])
    assert "Wrote 20,000 rows" in here("graphshard demo --out demo")
    assert "--undirected" in here("partition --help")
    assert "#SBATCH --nodes=3" in here("graphshard slurm train --nodes 3 -- parts --out run")
    assert "completions: 3" in here("graphshard kubernetes train --nodes 3 --image i --volume v -- parts --out run")
    return here


def test_an_install_from_git_has_the_files_of_the_wheel(tmp_path):
    for target, source in {"of-wheel": wheel(tmp_path), "of-git": [f"git+{ROOT.as_uri()}"]}.items():
        run(tmp_path, [sys.executable], "-m pip install --quiet --no-compile --no-deps --target", target, source)
    assert (tmp_path / "of-git/graphshard/trainer/run/store.py").is_file()
    run(tmp_path, "diff --recursive of-wheel/graphshard of-git/graphshard")


def test_an_install_works(tmp_path):
    here = install_and_try(tmp_path, sys.executable)
    example = shutil.copy(ROOT / "examples/dgl_sage.py", tmp_path)
    printed = here("graphshard launch demo/parts --local-hosts 2 --out run --device cpu --", [example])
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.8


def floors():
    """The oldest version that pyproject.toml allows, by dependency."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["pyg"]])
    return {each.name: bound.version for each in declared for bound in each.specifier if bound.operator == ">="}


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest dependencies have wheels only for Python 3.11")
@pytest.mark.parametrize("torch", [floors()["torch"], version("torch")], ids=["oldest_torch", "current_torch"])
def test_the_oldest_dependencies_work(tmp_path, torch):
    here = partial(run, tmp_path)
    pins = floors() | {"torch": torch}
    (tmp_path / "floors.txt").write_text("\n".join(f"{name}=={pin}" for name, pin in pins.items()))
    here([sys.executable], "-m venv env")
    packages = [f"{wheel(tmp_path)}[pyg]", "pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "expecttest"]
    here("pip install --quiet --no-compile --no-cache-dir --constraint floors.txt", packages)
    installed = here("python -c", ["import torch; print(torch.__version__)"]).split()[0]
    assert installed in Requirement(f"torch=={torch}").specifier  # 2.4 admits 2.4.0, and not 2.4.1
    assert "Wrote 20,000 rows" in here("graphshard demo --out demo")  # on 2 hosts

    # The simulated GPU then applies this torch's autocast lists. The copy keeps the checkout off the module path.
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    here("pytest tests/gpu/test_results.py tests/gpu/test_kernels.py -k", ["bf16 or kernel"])


@pytest.mark.skipif(not PYTHON_WITHOUT_DGL, reason="set GRAPHSHARD_TEST_PYTHON_313 to a Python 3.13")
def test_without_dgl_the_demo_works_and_blocks_say_why_not(tmp_path):
    here = install_and_try(tmp_path, PYTHON_WITHOUT_DGL)
    script = "import graphshard as gs\nnext(iter(gs.NodeLoader(gs.connect(), fanout=[2]))).dgl_blocks()\n"
    (tmp_path / "blocks.py").write_text(script)
    printed = here("graphshard launch demo/parts -- blocks.py", status=2)
    assert "\ngraphshard: This needs DGL" in printed and "Python 3.12 and older" in printed
