"""Turns a full disk, a quota or a file-size limit into a message."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from graphshard.errors import InputError

_REMEDIES = {
    errno.ENOSPC: "the disk is full. Free some space, or choose another disk",
    errno.EDQUOT: "the disk quota is used up. Free some space, or choose another disk",
    errno.EFBIG: "a file would pass the size limit. Raise `ulimit -f`, or choose another file system",
}


def is_out_of_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _REMEDIES


def write_error(error: OSError, place: object) -> InputError:
    """The message for a failed write to `place`, which is a path or a description."""
    return InputError(f"Cannot write {place}: {_REMEDIES.get(error.errno or 0, error.strerror or error)}.")


@contextmanager
def needing_room(place: object) -> Iterator[None]:
    """Raise an InputError that names `place` if a write in the context runs out of room."""
    try:
        yield
    except OSError as error:
        if not is_out_of_room(error):
            raise
        raise write_error(error, place) from None
