"""Makes sure that all hosts see the same input, since each reads a part of it for all. Both checks are exchanges."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graphshard.errors import InputError
from graphshard.partition.tables.storage.location import Location, reading, size_of
from graphshard.partition.workers.group import Group

_REMEDY = "Every host must see the same input at the same path: put it in a shared folder or a bucket."


@contextmanager
def opened_by_all(group: Group) -> Iterator[None]:
    """For a block that does the same on every host, with no exchange. If only some fail, the error says so."""
    try:
        yield
    except InputError as error:
        if group.any(False):
            raise InputError(f"On host {group.rank}, counted from 0: {error} {_REMEDY}") from None
        raise
    group.any(True)


def require_same_files(name: str, paths: Sequence[Location], group: Group) -> None:
    """Raise unless `paths` have the same names and sizes on every host. `name` stands for them in the message."""
    if group.size == 1:
        return
    with reading(name):
        own = [(path.name, size_of(path)) for path in paths]
    listings = group.all_gather(zlib.crc32(repr(own).encode()))
    for rank, listing in enumerate(listings):
        if listing != listings[0]:
            raise InputError(f"{name} is not the same on hosts 0 and {rank}, counted from 0. {_REMEDY}")
