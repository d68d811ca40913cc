"""`doctor --self-test` passes where the results are right, and only there."""

import json
import os

from tests import simulated_gpu
from tests.support import cli

# Only the job on several ranks gets the fault, so the one that it is held to stays right.
SLIGHTLY_WRONG_SUMS = """
import os

if os.environ.get("WORLD_SIZE", "1") != "1":
    import torch.nn.functional as F

    right = F.embedding_bag
    F.embedding_bag = lambda *args, **kwargs: right(*args, **kwargs) * 1.001
"""


def self_test(folder, flags, env, status=0):
    (temporary := folder / "tmp").mkdir()
    done = cli("doctor --self-test", flags, cwd=folder, env={**env, "TMPDIR": str(temporary)}, status=status)
    assert not list(temporary.glob("graphshard*"))
    return done, json.loads((folder / "graphshard-self-test.json").read_text())


def test_it_passes_on_simulated_gpus(tmp_path):
    done, report = self_test(tmp_path, "--local-hosts 2", simulated_gpu.environment(2))
    assert done.stdout.endswith("All is well.\n") and "2 x Simulated GPU" in report["cluster"][1]
    assert [job["passed"] for job in report["jobs"].values()] == [True] * 4
    assert list(report["gigabytes_per_second"]) == ["copy to the GPU", "all-reduce", "row fetch between hosts"]


def test_it_fails_on_a_planted_wrong_result(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLIGHTLY_WRONG_SUMS)
    flags, env = "--device cpu --trainers-per-host 2", {**os.environ, "PYTHONPATH": str(tmp_path)}
    done, report = self_test(tmp_path, flags, env, status=1)
    assert "Job 'graph': PROBLEM" in done.stdout and "wrong results" in report["error"]
    assert not report["jobs"]["link"]["passed"]
