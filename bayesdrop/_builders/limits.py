"""Refusing at once a result that cannot fit in memory."""

MOST_VALUES = 500_000_000  # 4 GB of float64


def check_size(what: str, values: int, cure: str) -> None:
    if values > MOST_VALUES:
        raise ValueError(
            f"{what} would take {values * 8 / 1e9:,.1f} GB; the limit is "
            f"{MOST_VALUES * 8 / 1e9:g} GB. {cure}"
        )
