import pyarrow.parquet as pq
import pytest

from tests.support import ROOT, Gate, assert_same_weights, cli, losses, processes, wait_for

pytestmark = pytest.mark.cluster
TEMPLATES = ROOT / "deploy" / "slurm"


class Batch:
    def __init__(self, slurm, folder, job_id):
        self._slurm, self.id, self._log = slurm, job_id, folder / f"slurm-{job_id}.out"

    def field(self, name):
        return self._slurm.run("squeue -h --states=all -j", self.id, "-O", name).stdout.strip()

    def printed(self):
        return self._log.read_text() if self._log.exists() else ""

    def until(self, condition):
        def met():
            has_ended = self.field("State") in ("FAILED", "COMPLETED", "CANCELLED")
            result = condition()
            assert result or not has_ended, self.printed()
            return result

        wait_for(met)

    def finish(self):
        self.until(lambda: self.field("State") == "COMPLETED")


def submit(slurm, folder, template, *arguments):
    done = slurm.run("sbatch --parsable", TEMPLATES / f"{template}.sbatch", *arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    return Batch(slurm, folder, done.stdout.strip())


def test_the_templates_partition_train_requeue_and_predict(slurm, plain, tmp_path):
    submit(slurm, tmp_path, "partition", plain.folder / "graph.yaml", "--parts 4 --out parts").finish()
    unbroken, gate = Gate(tmp_path / "unbroken"), Gate(tmp_path / "with a space", limit=5)
    cli("train", tmp_path / "parts", unbroken.flags, "--local-hosts 2")

    job = submit(slurm, tmp_path, "train", "parts", gate.flags)
    job.until(gate.reached)
    assert [len(processes(gate.run, "trainer", node)) for node in ("n0", "n1")] == [1, 1]
    slurm.run("scancel --batch --signal=USR1", job.id, check=True)
    job.until(lambda: "Stopping at the next checkpoint" in job.printed())
    gate.open()
    job.until(lambda: job.field("State") == "PENDING")
    assert 5 < len(losses(gate.run)) < len(losses(unbroken.run))
    job.finish()
    assert job.field("RestartCnt") == "1" and "Resuming from the checkpoint" in job.printed()
    assert losses(gate.run) == losses(unbroken.run)
    assert_same_weights(gate.run, unbroken.run)

    submit(slurm, tmp_path, "predict", gate.run, "--out predictions.parquet").finish()
    assert len(set(pq.read_table(tmp_path / "predictions.parquet")["id"].to_pylist())) == 240


def test_scancel_leaves_no_process(slurm, plain, tmp_path):
    gate = Gate(tmp_path, limit=2)
    flags = "slurm train --nodes 2 --cpus 2 --time 10 --submit --"
    done = cli(flags, plain.parts(4), gate.flags, cwd=tmp_path, **slurm.on_head)
    job = Batch(slurm, tmp_path, done.stdout.split()[-1])
    job.until(gate.reached)
    assert len(slurm.job_processes()) >= 8
    slurm.run("scancel", job.id, check=True)
    wait_for(lambda: not slurm.job_processes(), 30)
