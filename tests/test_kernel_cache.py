"""An install that cannot be written to, run by a user with no home."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    shutil.copytree(ROOT / "graphshard", folder / "graphshard", ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(folder.rglob("__init__.py")):
        (package.parent / "__pycache__").touch()  # a file in the way stops root too, and permissions would not
    return folder


@pytest.fixture
def python(install, tmp_path):
    def run(code, **variables):
        environment = {"PYTHONPATH": install, "HOME": os.devnull, "TMPDIR": tmp_path, **variables}
        command = [sys.executable, "-P", "-c", code]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def own(folder, attempt=0):
    return folder / f"graphshard-kernels-{os.geteuid()}-{attempt}"


def chosen(python, **variables):
    return python("import os, graphshard; print(os.environ.get('NUMBA_CACHE_DIR', ''))", **variables)


def test_kernels_run_and_are_cached_in_a_private_folder(python, tmp_path):
    code = "from graphshard.common.compiled.hashing import unit\n"
    code += "print(unit(1 << 62), sum(unit.stats.cache_hits.values()))"
    assert python(code) == "0.5 0"
    assert own(tmp_path).stat().st_mode & 0o777 == 0o700 and any(own(tmp_path).rglob("*.nbc"))
    assert python(f"import numba; {code}") == "0.5 1"  # though numba read its settings before we were imported


@pytest.mark.parametrize("flaw", ["open to all", "a link", "another user's"])
def test_a_folder_that_others_could_fill_is_passed_over(python, tmp_path, flaw):
    taken = own(tmp_path)
    taken.mkdir(0o700)
    if flaw == "open to all":
        taken.chmod(0o777)
    elif flaw == "a link":
        taken.symlink_to(taken.rename(tmp_path / "elsewhere"))
    elif os.geteuid() == 0:
        os.chown(taken, 12345, 12345)
    else:
        pytest.skip("needs root")
    assert chosen(python) == str(own(tmp_path, 1))
    assert chosen(python, NUMBA_CACHE_DIR=taken) == str(own(tmp_path, 1))  # as inherited from another machine


def test_numbas_own_choices_come_first(python, tmp_path):
    assert chosen(python, NUMBA_CACHE_DIR=tmp_path / "mine") == str(tmp_path / "mine")
    assert chosen(python, HOME=tmp_path) == chosen(python, XDG_CACHE_HOME=tmp_path) == ""
    assert not own(tmp_path).exists()
    assert chosen(python, NUMBA_CACHE_DIR=os.devnull) == str(own(tmp_path))


def test_the_help_loads_no_numba(python):
    code = "import sys, graphshard.launcher.cli.main as cli; cli.build_app(); print('numba' in sys.modules)"
    assert python(code) == "False"
