"""A shuffle that is never stored, so that a resume costs nothing however large the data set is."""

import math

from horovod.common._batch_schedule import derive_seed

_ROUNDS = 6
_MASK = (1 << 64) - 1
# Odd numbers whose bits look random: the fractions of the golden ratio and of the root of 3.
_FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B


class Permutation:
    """A random order of `range(length)`, as a Feistel network on the cells of a square."""

    def __init__(self, length: int, seed: int) -> None:
        self._length = length
        self._side = math.isqrt(max(length - 1, 0)) + 1
        self._keys = [derive_seed(seed, number) for number in range(_ROUNDS)]

    def __getitem__(self, place: int) -> int:
        if not 0 <= place < self._length:
            raise IndexError(place)
        side = self._side
        while True:
            row, column = divmod(place, side)
            for key in self._keys:
                mixed = (column + key) * _FIRST_FACTOR & _MASK
                mixed = (mixed ^ mixed >> 32) * _SECOND_FACTOR & _MASK
                row, column = column, (row + (mixed >> 24)) % side
            place = row * side + column
            # The square has a few cells too many. Going on from one of them still ends at a unique index.
            if place < self._length:
                return place
