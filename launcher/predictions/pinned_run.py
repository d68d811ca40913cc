"""Keeps a run's checkpoints readable for `predict`, while `train` may be deleting old ones."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from graphshard.common.files import locked_folder
from graphshard.errors import InputError
from graphshard.trainer.run.checkpoint_index import FOLDER, MANIFEST
from graphshard.trainer.run.store import LABELS_FILE

_TRIES = 20


@contextmanager
def pinned_run(run: Path) -> Iterator[Path]:
    """A folder with hard links to the run's finished checkpoints and labels; or `run`, if it cannot hold links."""
    with ExitStack() as stack:
        pinned = run
        with suppress(OSError, InputError):
            if (run / FOLDER).is_dir():
                folder = stack.enter_context(locked_folder(run, ".predict-"))
                if any(_link_checkpoints(run, folder) for _ in range(_TRIES)):
                    if (run / LABELS_FILE).exists():  # with --label-window they are inputs
                        os.link(run / LABELS_FILE, folder / LABELS_FILE)
                    pinned = folder
        yield pinned.absolute()


def _link_checkpoints(run: Path, folder: Path) -> bool:
    """Link each checkpoint that is whole into `folder`. Returns whether there was one."""
    for manifest in sorted(run.glob(f"{FOLDER}/*/{MANIFEST}"), reverse=True):
        copy = folder / FOLDER / manifest.parent.name
        copy.mkdir(parents=True)
        try:
            # The manifest is the first to be deleted, so if it can be linked last, the rest is whole.
            for file in sorted(manifest.parent.glob("[!.]*"), key=lambda file: file == manifest):
                os.link(file, copy / file.name)
            (copy / MANIFEST).stat()
        except FileNotFoundError:
            shutil.rmtree(copy)
    return any(folder.glob(f"{FOLDER}/*"))
