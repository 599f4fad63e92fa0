"""Working through a large array a block at a time, so that no temporary is as large as it is."""

from collections.abc import Iterator

_VALUES_AT_ONCE = 2**17


def blocks(length: int, values_each: int) -> Iterator[slice]:
    """Consecutive slices of an axis, each of whose entries stands for so many values."""
    step = max(_VALUES_AT_ONCE // max(values_each, 1), 1)
    return (slice(start, start + step) for start in range(0, max(length, 1), step))
