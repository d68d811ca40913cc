"""`--tensorboard`: the trainers' reports as TensorBoard events, written on the launching machine."""

import time
from pathlib import Path
from typing import Any

from graphshard.errors import InputError

FOLDER = "tensorboard"


class TensorBoardLog:
    def __init__(self, run: Path) -> None:
        try:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise InputError("--tensorboard needs TensorBoard. Install it with `pip install tensorboard`.") from None
        self._writer = EventFileWriter(str(run / FOLDER), flush_secs=5)
        self._step = 0

    def hear(self, report: dict[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._step = report.get("step", self._step)
        event = Event(wall_time=time.time(), step=self._step)
        scalars = {}
        match report["kind"]:
            case "step":
                scalars = {"train/loss": report["loss"]}
            case "epoch":
                scalars = {f"val/{name}": value for name, value in report["val"].items()}
                scalars |= {f"seconds/{stage}": value for stage, value in report["stage_seconds"].items()}
                scalars |= {f"data/{name}": report[name] for name in ("seeds_per_second", "cache_hit_rate")}
            case "result":
                scalars = {f"test/{name}": value for name, value in report["test"].items()}
            case "resumed":  # TensorBoard then hides the steps that were lost
                event.step += 1
                event.session_log.status = SessionLog.START
        for name, value in scalars.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()
