"""Features as int8: each column has a step and a shift, and a stored byte stands for `(byte + shift) * step`."""

from dataclasses import dataclass

import numpy as np

from graphshard.partition.store.manifest import Features

LOWEST_BYTE = -128
HIGHEST_BYTE = 127
STEPS = HIGHEST_BYTE - LOWEST_BYTE
_FLOAT = np.finfo(np.float32)


@dataclass(frozen=True, eq=False)
class Scales:
    """The float32 step and shift of each column.

    A shift is a whole number, so 0 is exact in every column whose range has it. Widening rounds at most once, so it
    gives the same bits on any device.
    """

    steps: np.ndarray
    shifts: np.ndarray

    @classmethod
    def of(cls, features: Features | None) -> "Scales | None":
        """Those of a stored table, or None unless it is int8."""
        if features is None or not features.scales:
            return None
        steps, shifts, _, _ = np.array(features.scales, np.float32).T.copy()
        return cls(steps, shifts)

    @classmethod
    def of_means(cls, features: Features) -> "Scales":
        """Scales for the means of an int8 table's rows. The table's own would round a mean of flags to 0 or 1."""
        _, _, low, high = np.array(features.scales).T
        return cls.covering(low, high)

    @classmethod
    def covering(cls, low: np.ndarray, high: np.ndarray, least_steps: np.ndarray | float = 0) -> "Scales":
        """The finest scales that hold `low` to `high` in each column, with steps that are powers of two.

        The spare room is shared between both ends. None of it goes below 0 in a column with no negative value.
        """
        low = low.astype(np.float64)
        high = high.astype(np.float64)
        resolvable = np.maximum(np.maximum(-low, high) * _FLOAT.epsneg, _FLOAT.tiny)  # float32 tells no finer steps
        needed = np.maximum(np.maximum((high - low) / STEPS, resolvable), least_steps)
        fractions, exponents = np.frexp(needed)
        steps = np.ldexp(1.0, exponents - (fractions == 0.5))
        steps[np.ceil(high / steps) - np.floor(low / steps) > STEPS] *= 2

        first = np.floor(low / steps)
        first -= (STEPS - (np.ceil(high / steps) - first)) // 2
        first = np.where(low >= 0, np.maximum(first, 0), first)
        return cls(steps.astype(np.float32), (first - LOWEST_BYTE).astype(np.float32))

    def __getitem__(self, columns: np.ndarray | slice) -> "Scales":
        return Scales(self.steps[columns], self.shifts[columns])

    def levels(self, values: np.ndarray) -> np.ndarray:
        """The nearest byte for each value, as a float that may lie outside a byte's range."""
        with np.errstate(over="ignore"):
            levels = values.astype(np.float32, copy=False) / self.steps
        np.rint(levels, out=levels)
        levels -= self.shifts
        return levels

    def narrow(self, values: np.ndarray) -> np.ndarray:
        """Rows of floats as int8. A value outside its column's range becomes the nearer end."""
        return self.levels(values).clip(LOWEST_BYTE, HIGHEST_BYTE).astype(np.int8)

    def widen(self, rows: np.ndarray) -> np.ndarray:
        """Rows of int8 as float32."""
        values = rows + self.shifts
        values *= self.steps
        return values


def to_stored(features: Features, values: np.ndarray) -> np.ndarray:
    """Finite rows of floats, as `partition --like` would store them in a table with these features."""
    scales = Scales.of(features)
    return scales.narrow(values) if scales else values.astype(features.dtype, copy=False)


def from_stored(features: Features, rows: np.ndarray) -> np.ndarray:
    """The floats that stored rows stand for."""
    scales = Scales.of(features)
    return scales.widen(rows) if scales else rows
