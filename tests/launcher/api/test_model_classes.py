"""A class as `model`. tests/launcher/workflows/test_tuning.py trains one from a package."""

import runpy
from importlib import import_module

import pytest
import torch

import graphshard as gs
from graphshard.launcher.api.model_classes import with_named_model


def test_a_class_in_a_file_of_its_own_is_named_by_that_file(tmp_path, monkeypatch):
    (tmp_path / "lone_net.py").write_text("import torch\nclass Net(torch.nn.Module): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    named = with_named_model({"model": import_module("lone_net").Net, "epochs": 2})
    assert named == {"model": f"{tmp_path / 'lone_net.py'}:Net", "epochs": 2}


def test_a_class_that_the_trainers_cannot_import_is_refused(plain, tmp_path):
    class Local(torch.nn.Module): ...

    with pytest.raises(gs.InputError, match=r"cannot import .*Local. Define it at the top level of a .py file"):
        gs.train(plain.parts(1), out=tmp_path, model=Local)


def test_a_script_that_a_trainer_runs_for_its_model_starts_no_second_job(plain, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import graphshard as gs\ngs.train({str(plain.parts(1))!r}, out={str(tmp_path / 'run')!r})\n")
    with pytest.raises(gs.InputError, match="Put its calls under `if __name__"):
        runpy.run_path(str(script), run_name="graphshard_user_model")
    assert not (tmp_path / "run").exists()
