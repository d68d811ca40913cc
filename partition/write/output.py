"""A worker's run from start to end: its folders, its `Work`, and the parts that it publishes."""

import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphshard.common.files import is_out_of_room, needing_room, sync, write_atomically
from graphshard.common.machine import free_memory, machine_id, usable_cores
from graphshard.errors import InputError
from graphshard.partition.config.options import AllOptions
from graphshard.partition.store.holders import Holders, ready_folder, staged_folder
from graphshard.partition.store.manifest import MANIFEST_NAME, Manifest
from graphshard.partition.work import Output, Shortage, Watcher, Work
from graphshard.partition.workers import publishing
from graphshard.partition.workers.folders import WorkerFolders
from graphshard.partition.workers.site import Prepared, Site
from graphshard.partition.workers.stages import Stages

_NOT_IN_THE_RESULT = {"force", "memory", "scratch"}


@contextmanager
def open_work(
    out: Path, options: AllOptions, watcher: Watcher | None = None, site: Site | None = None
) -> Iterator[Work]:
    """Yield this worker's `Work`, whose `publish` makes `out`. Every worker enters it.

    Bad input on any worker is raised on all, and leaves nothing behind. Any other failure keeps the finished stages.
    """
    run = _Run(out, options, watcher or Watcher(), site or Site())
    group = run.group
    try:
        with group.together(), needing_room(f"{out} or its --scratch files{run.on_host}"):
            yield run.open()
    except InputError as error:
        run.close(keep_stages=group.any(_is_no_fault_of_the_input(error)) or not run.stages.has_begun)
        group.barrier()  # the first report of the error ends all workers
        raise
    except BaseException:
        run.close(keep_stages=True)
        raise
    run.close(keep_stages=False)


def _is_no_fault_of_the_input(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, Shortage | ConnectionError | TimeoutError) or is_out_of_room(error):
            return True
        error = error.__context__
    return False


class _Run:
    def __init__(self, out: Path, options: AllOptions, watcher: Watcher, site: Site) -> None:
        self.group = site.group
        self._host_name = site.host(site.group.rank).name if site.hosts or site.group.size > 1 else None
        self.on_host = f" on host {self._host_name}" if self._host_name else ""
        self._out = out
        self._options = options
        self._site = site
        self._watcher = watcher
        self._folders = WorkerFolders(out, site.stage, options.scratch, site.group.rank)
        self._remarks: list[str] = []
        self._mark = ""
        self._sharers: list[int] = []  # the ranks whose parts go to the same folder. The first of them publishes it.
        settings = {name: repr(value) for name, value in options if name not in _NOT_IN_THE_RESULT}
        self.stages = Stages(
            self._folders.stages, self._folders.scratch, site.group, self._remarks, settings, watcher.resumed
        )
        self._has_claimed = False

    def open(self) -> Work:
        group = self.group
        folders = self._folders
        self._mark = group.broadcast(f"mark-{secrets.token_hex(8)}-")
        folders.claim(self._mark)
        self._has_claimed = True
        own_machine = (machine_id(), socket.gethostname())  # a pod has a name and limits of its own
        machines = group.all_gather(own_machine)
        self._sharers = folders.sharers(self._mark, group.size)
        if group.rank == self._sharers[0]:  # alone, since the check takes a lock
            self._check_target()
        group.barrier()
        folders.remove_strays(self._mark)
        scratch_sharers = folders.sharers(self._mark, group.size, of_scratch=True)
        neighbours = machines.count(own_machine)
        return Work(
            folders.scratch,
            self._options.memory or free_memory() // neighbours,
            self._watcher,
            remarks=self._remarks,
            cores=self._site.cores or max(1, usable_cores() // neighbours),
            group=group,
            output=Output(folders.parts, self._publish, self.on_host, len(self._sharers), len(scratch_sharers)),
            kept_stages=self.stages,
        )

    def close(self, keep_stages: bool) -> None:
        has_stages = self.stages.close()
        self._folders.release(keep_stages and (has_stages or not self._has_claimed))

    def _check_target(self) -> None:
        if self._site.stage:
            return
        try:
            publishing.check_target(self._out, self._options.force)
        except InputError as error:
            raise InputError(f"Host {self._host_name}: {error}" if self._host_name else str(error)) from None

    def _publish(self, manifest: Manifest) -> None:
        self.group.barrier()
        if self._site.stage:
            folder = staged_folder(self._site.stage, manifest)
            prepared = self._prepared(manifest, folder if folder.parts[0] == "~" else folder.absolute())
            self._add_to_stage(manifest, folder.expanduser(), prepared)
            self._commit(prepared)
        else:
            self._replace_out(manifest, self._prepared(manifest, self._out.absolute()))
        self.group.barrier()

    def _prepared(self, manifest: Manifest, folder: Path) -> Prepared:
        hosts = [
            self._site.host(rank).model_copy(update={"parts": self.group.parts_of(len(manifest.parts), rank)})
            for rank in range(self.group.size)
        ]
        holders = Holders(folder=folder, hosts=hosts)
        return Prepared(manifest=manifest.model_dump_json(indent=1), holders=holders, mark=self._mark)

    def _written_by(self, rank: int, manifest: Manifest) -> list[Path]:
        parts = self.group.parts_of(len(manifest.parts), rank)
        return [self._folders.parts_of(rank) / manifest.parts[part].folder for part in parts]

    def _replace_out(self, manifest: Manifest, prepared: Prepared) -> None:
        rank = self.group.rank
        is_publisher = rank == self._sharers[0]
        try:
            if is_publisher:
                self._check_target()
                self._gather(manifest, prepared)
            deciding_rank = self._commit(prepared)
        except InputError:
            if is_publisher:
                shutil.rmtree(ready_folder(self._out), ignore_errors=True)
            raise
        if rank == deciding_rank:
            publishing.replace_with_ready(self._out)
        self.group.barrier()
        if is_publisher and rank != deciding_rank:
            publishing.replace_with_ready(self._out)

    def _gather(self, manifest: Manifest, prepared: Prepared) -> None:
        with publishing.making_ready(self._out, prepared) as folder:
            for rank in self._sharers:
                for part in self._written_by(rank, manifest):
                    os.rename(part, folder / part.name)

    def _add_to_stage(self, manifest: Manifest, folder: Path, prepared: Prepared) -> None:
        """The folder is named by the fingerprint, so a file that is already there is replaced by its equal."""
        folder.mkdir(exist_ok=True)
        for part in self._written_by(self.group.rank, manifest):
            (folder / part.name).mkdir(exist_ok=True)
            for file in part.iterdir():
                os.replace(file, folder / part.name / file.name)
            sync(folder / part.name)
        self.group.barrier()
        if self.group.rank == self._sharers[0]:
            write_atomically(folder / MANIFEST_NAME, prepared.manifest)

    def _commit(self, prepared: Prepared) -> int | None:
        """Once all are prepared, tell the launcher. Returns the first rank that shares its folder, if any does."""
        self.group.barrier()
        rank = None
        if self.group.rank == 0 and self._site.commit:
            rank = self._site.commit(prepared)
        elif self.group.rank == 0:
            rank = publishing.commit(self._out, self._options.force, prepared)
        return self.group.broadcast(rank)
