"""An adjacency matrix from `scipy.sparse.save_npz`. Entry (i, j) is an edge from i to j, counted from 0."""

import zipfile
import zlib
from pathlib import Path

from graphshard.errors import InputError
from graphshard.partition.formats.description import Builder, in_pieces


def read(path: Path, builder: Builder) -> None:
    import scipy.sparse

    try:
        with zipfile.ZipFile(path) as archive:
            builder.require_memory(4 * sum(member.file_size for member in archive.infolist()))
        stored = scipy.sparse.load_npz(path)
        getattr(stored, "check_format", bool)(True)  # SciPy's kernels trust the indices
        matrix = scipy.sparse.coo_array(stored)
        height, width = matrix.shape
    except (ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is a .npz archive, but not one sparse adjacency matrix. Save that with scipy.sparse.save_npz, "
            "or save the edges as a table."
        ) from None
    matrix.eliminate_zeros()
    columns = {"src": matrix.row, "dst": matrix.col}
    has_values = bool((matrix.data != 1).any())
    if has_values:
        columns["value"] = matrix.data
    ends = builder.add_matrix_nodes(height, width, first_id=0)
    rows = (dict(zip(columns, piece, strict=True)) for piece in zip(*map(in_pieces, columns.values()), strict=True))
    builder.add_edges("edge", ends, rows, {}, features=["value"] if has_values else None)
