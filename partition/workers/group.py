"""The workers that cut one graph, and what they exchange. One machine is a group of one."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol, TypeVar

import numpy as np

from graphshard.errors import InputError
from graphshard.partition.store.holders import share_parts
from graphshard.partition.workers.packing import Live, pack, unpack

T = TypeVar("T")

CHUNK_BYTES = 16 << 20  # the most that an all-reduce holds beside its array
_REFUSAL = -1  # in a header, in place of the call's number


class Transport(Protocol):
    def transfer(self, outgoing: dict[int, np.ndarray], incoming: dict[int, np.ndarray]) -> None:
        """Send bytes to other ranks, and fill buffers with theirs. Both ends know each length, which may be 0."""


class Group(Live):
    """Every worker makes the same calls in the same order, from one thread at a time.

    A value is anything that `packing.to_json` takes. A worker gets its own value back as it is, not as a copy.
    """

    def __init__(self, rank: int = 0, size: int = 1, transport: Transport | None = None) -> None:
        self.rank = rank
        self.size = size
        self.bytes_sent = 0
        self._transport = transport
        self._others = [other for other in range(size) if other != rank]
        self._agreed: InputError | None = None

    def share(self, count: int, rank: int | None = None) -> range:
        """This worker's, or `rank`'s, run of `count` things that are divided evenly and in order."""
        rank = self.rank if rank is None else rank
        return range(count * rank // self.size, count * (rank + 1) // self.size)

    def parts_of(self, part_count: int, rank: int | None = None) -> tuple[int, ...]:
        """The parts that this worker, or `rank`, writes."""
        return share_parts(part_count, self.size)[self.rank if rank is None else rank]

    def all_to_all(self, values: Sequence[T]) -> list[T]:
        """Send `values[r]` to rank r. Returns what each rank sent to this one."""
        assert len(values) == self.size
        received = self._exchange("all_to_all", {other: pack(values[other]) for other in self._others})
        return [received.get(rank, values[rank]) for rank in range(self.size)]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank."""
        if self.size == 1:
            return [value]
        received = self._exchange("all_gather", dict.fromkeys(self._others, pack(value)))
        return [received.get(rank, value) for rank in range(self.size)]

    def gather(self, value: T, root: int = 0) -> list[T]:
        """Every rank's value on `root`, and an empty list on the others."""
        if self.rank != root:
            self._exchange("gather", {root: pack(value)})
            return []
        received = self._exchange("gather", {})
        return [received.get(rank, value) for rank in range(self.size)]

    def broadcast(self, value: Any, root: int = 0) -> Any:
        """`root`'s value. The others' are ignored."""
        if self.size == 1:
            return value
        outgoing = dict.fromkeys(self._others, pack(value)) if self.rank == root else {}
        return self._exchange("broadcast", outgoing).get(root, value)

    def barrier(self) -> None:
        self._exchange("barrier", {})

    def sum(self, number: int) -> int:
        return sum(self.all_gather(int(number)))

    def any(self, flag: bool) -> bool:
        return any(self.all_gather(bool(flag)))

    def all_reduce(self, array: np.ndarray, operation: np.ufunc = np.add) -> np.ndarray:
        """Combine all workers' arrays in place, in order of rank and in bounded chunks. Returns `array`."""
        if self.size == 1:
            return array
        assert array.flags.c_contiguous
        flat = array.reshape(-1)
        step = CHUNK_BYTES // flat.itemsize
        for start in range(0, len(flat), step):
            chunk = flat[start : start + step]
            starts = [self.share(len(chunk), rank).start for rank in range(self.size + 1)]
            total, *rest = self.all_to_all([chunk[first:end] for first, end in pairwise(starts)])
            for piece in rest:
                operation(total, piece, out=total)
            chunk[starts[self.rank] : starts[self.rank + 1]] = total
            self.all_gather_into(chunk, starts)
        return array

    def all_gather_into(self, array: np.ndarray, starts: Sequence[int] | np.ndarray) -> None:
        """Complete `array` in place, with no copy. Rank r has filled its rows from `starts[r]` to `starts[r + 1]`."""
        if self.size == 1:
            return
        assert array.flags.c_contiguous and len(starts) == self.size + 1
        self._exchange(f"all_gather_into {[int(start) for start in starts]} {array.dtype} {array.shape[1:]}", {})
        pieces = [array[first:end].reshape(-1).view(np.uint8) for first, end in pairwise(starts)]
        self._transfer(dict.fromkeys(self._others, pieces[self.rank]), {other: pieces[other] for other in self._others})

    def shuffle(self, ranks: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
        """Send row i of the columns to `ranks[i]`. Returns the rows that came here, by sender and in their order."""
        if self.size == 1:
            return list(columns)
        order = np.argsort(ranks.astype(np.uint16), kind="stable")  # a radix sort, at this width
        ends = np.cumsum(np.bincount(ranks, minlength=self.size))
        received = self.all_to_all([[column[rows] for column in columns] for rows in np.split(order, ends[:-1])])
        return [np.concatenate(pieces) for pieces in zip(*received, strict=True)]

    def in_step(self, chunks: Iterable[T], empty: T) -> Iterator[T]:
        """Yield this worker's chunks and then `empty`, until no worker has any left. The loop's body may exchange.

        Bad input in `chunks` is raised only once the lower ranks have no more, as one machine would read theirs first.
        """
        try:
            for chunk in chunks:
                self.all_gather(True)
                yield chunk
        except InputError as error:
            while error is not self._agreed and any(self.all_gather(False)[: self.rank]):
                yield empty
            raise
        while any(self.all_gather(False)):
            yield empty

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make bad input on any worker raise the same InputError on all, at their next exchange or at the end.

        Of several errors, that of the lowest rank wins: its rows are those that one machine would read first.
        Any other exception ends the worker, and the job controller then ends the rest.
        """
        try:
            yield
        except InputError as error:
            if self.size == 1 or error is self._agreed:
                raise
            self._swap_headers(_REFUSAL, {})
            raise self._agree_on_error(error) from None
        self.barrier()

    def _exchange(self, call: str, outgoing: dict[int, np.ndarray]) -> dict[int, Any]:
        """Send packed values to some ranks. Returns the values of those that sent one here."""
        if self.size == 1:
            return {}
        number = zlib.crc32(call.encode())
        headers = self._swap_headers(number, outgoing)
        numbers = {int(header[0]) for header in headers.values()}
        if _REFUSAL in numbers:
            raise self._agree_on_error(None)
        assert numbers == {number}, f"Worker {self.rank} calls {call}, and another does not."
        incoming = {other: np.empty(length, np.uint8) for other, (_, length) in headers.items() if length}
        self._transfer(outgoing, incoming)
        return {other: unpack(packed, self) for other, packed in incoming.items()}

    def _swap_headers(self, number: int, outgoing: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Tell each worker which call this is and how many bytes it will get, and learn the same from each."""
        own = {other: np.array([number, len(outgoing.get(other, ()))], np.int64) for other in self._others}
        theirs = {other: np.empty(16, np.uint8) for other in self._others}
        self._transfer({other: header.view(np.uint8) for other, header in own.items()}, theirs)
        return {other: header.view(np.int64) for other, header in theirs.items()}

    def _agree_on_error(self, own: InputError | None) -> InputError:
        reports = self.all_gather(None if own is None else str(own))
        self._agreed = InputError(next(report for report in reports if report is not None))
        return self._agreed

    def _transfer(self, outgoing: dict[int, np.ndarray], incoming: dict[int, np.ndarray]) -> None:
        assert self._transport is not None
        self.bytes_sent += sum(map(len, outgoing.values()))
        self._transport.transfer(outgoing, incoming)
