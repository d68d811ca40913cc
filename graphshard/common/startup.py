"""Makes our own processes start and end sooner. A user's process, which only imports graphshard, is left alone."""

import atexit
import gc
import sys


def collect_garbage_seldom() -> None:
    """Imports make many objects and little garbage. Scanning them takes a fifth of the time, and again at exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def keep_pandas_from_arrow() -> None:
    """pyarrow imports pandas, if it is installed, as it makes its first array. Let it find none that time."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
