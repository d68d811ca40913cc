"""`gs.train` and `gs.predict`, from scripts and a real Jupyter kernel."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow.parquet as pq
import pytest
from jupyter_client import KernelManager

import graphshard as gs
from graphshard.launcher.api.keywords import PredictKeywords, TrainKeywords
from graphshard.launcher.workflows.settings import PredictFlags, TrainFlags
from tests.support import SCRIPTS, Gate, alive, cli, losses, processes, result_of, wait_for, with_descendants

pytestmark = pytest.mark.xdist_group("python")
SETTINGS = {"model": "gcn", "fanout": [3, 3], "hidden": 8, "batch_size": 20, "epochs": 2, "device": "cpu"}


@pytest.fixture(scope="module")
def by_command(plain, tmp_path_factory):
    run = tmp_path_factory.mktemp("command")
    flags = "--model gcn --fanout 3,3 --hidden 8 --batch-size 20 --epochs 2 --device cpu --local-hosts 2"
    cli("train", plain.parts(4), "--out", run, flags)
    return run


def test_every_flag_is_a_typed_keyword():
    assert TrainKeywords.__annotations__.keys() == TrainFlags.model_fields.keys()
    assert PredictKeywords.__annotations__.keys() == PredictFlags.model_fields.keys()


def test_a_script_with_no_main_guard(plain, by_command, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys\nimport graphshard as gs\nprint('once')\n"
        f"run = gs.train({str(plain.parts(4))!r}, out='run', local_hosts=2, **{SETTINGS})\n"
        "print('scored', run.metrics['test']['accuracy'], 'torch' in sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert f"scored {result_of(by_command)['test']['accuracy']} False" in done.stdout, done.stderr
    assert done.stdout.count("once") == 1 and losses(tmp_path / "run") == losses(by_command)


@pytest.fixture
def kernel(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)

    def execute(code):
        heard = []
        reply = client.execute_interactive(code, output_hook=heard.append, timeout=300)["content"]
        return reply.get("ename"), "".join(m["content"]["text"] for m in heard if m["msg_type"] == "stream")

    yield execute, manager
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_shows_progress_and_survives_an_interrupt(plain, by_command, kernel, tmp_path):
    execute, manager = kernel
    start = f"import graphshard as gs\nrun = gs.train({str(plain.parts(4))!r}, local_hosts=2, "
    gate = Gate(tmp_path / "gate", limit=2)
    held = {"out": str(gate.run), "model": f"{SCRIPTS / 'gated.py'}:Model", "env": {"GATE": str(gate.folder)}}
    with ThreadPoolExecutor(1) as pool:
        cell = pool.submit(execute, f"{start}**{SETTINGS | held})")
        wait_for(lambda: gate.reached() or cell.done())
        started = with_descendants(processes(gate.run))
        manager.interrupt_kernel()
        assert cell.result()[0] == "KeyboardInterrupt"
    assert len(started) >= 6 and not alive(started) and not psutil.Process(manager.provisioner.pid).children()

    error, printed = execute(f"{start}out='run', **{SETTINGS})")
    assert error is None and losses(tmp_path / "run") == losses(by_command)
    assert (
        "\rEpoch 1, loss " in printed and "█" in printed and "Epoch 2/2: loss" in printed and "Warning" not in printed
    )


def test_predict_from_another_thread(by_command, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        written = pool.submit(gs.predict, by_command, out=tmp_path / "p.parquet", device="cpu").result()
    rows = pq.read_table(written).sort_by("id")
    loaded = gs.load(by_command, device="cpu").predict(rows["id"])
    assert len(rows) == 240 and loaded["prediction"] == rows["prediction"]
    assert loaded["score"].to_pylist() == pytest.approx(rows["score"].to_pylist(), abs=1e-5)


def test_errors_have_their_public_classes(plain, tmp_path):
    with pytest.raises(gs.InputError, match="did you mean `epochs`"):
        gs.train(plain.parts(4), out=tmp_path, epoch=1)
    with pytest.raises(gs.InputError, match="--fanout: a fan-out is a count"):
        gs.train(plain.parts(4), out=tmp_path, fanout=[1.5])
    with pytest.raises(gs.InputError, match="The loss is"):  # raised in a trainer
        gs.train(plain.parts(4), out=tmp_path / "a", **SETTINGS, lr=1e30)
    failing = {"model": f"{SCRIPTS / 'gated.py'}:Model", "model_args": {"fails_on_rank": 0}}
    with pytest.raises(gs.ClusterError, match="ZeroDivisionError: on the third step"):
        gs.train(plain.parts(4), out=tmp_path / "b", **SETTINGS | failing)
