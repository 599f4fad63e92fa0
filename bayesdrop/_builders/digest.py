"""A short digest of what defines a builder's posterior, by which it knows its own draws.

It ignores what leaves the posterior as it is: the order of the rows, the container of X, and
rounding in sums. So X enters through a few rounded projections, rather than by its bytes.
"""

from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders.data.reading import Data
from bayesdrop._stage.record import FitRecord

_VERSION = "3:"  # of the digest


def make_mark(data: Data, *settings: Any) -> str:
    """A second part ties each row of X to its other values, unless that costs a Dask pass."""
    predictor, response, design = data.predictor, data.response, data.predictor.features.design
    factors = predictor.factors
    by_row = (response.y, response.trials, predictor.offset, *(f.values for f in factors))
    settings += (response.classes, predictor.features.labels, [(f.name, f.labels) for f in factors])
    columns: Any = {k: values + 0.0 for k, values in enumerate(by_row) if values is not None}
    columns |= {"weights": response.weights} if response.is_weighted else {}
    hashes = pd.util.hash_pandas_object(pd.DataFrame(columns), index=False).to_numpy()
    weights = 1.5 + np.sin(np.arange(design.shape[1]))
    summaries = (np.log(design.scale), design.center / design.scale, design.shift / design.scale)
    mark = _VERSION + _digest(
        [_summary(value) for value in settings],
        (design.shape, list(columns), int(hashes.sum()), design.entries.tolist()),
        [_rounded(weights @ np.arcsinh(summary)) for summary in summaries],
    )
    if not design.rows.in_memory:
        return mark
    projected = design.rows.join(lambda Z: Z @ (weights / design.scale))
    return f"{mark}-{_digest(_rounded((1 + hashes / 2.0**64) @ np.arcsinh(projected)))}"


def _summary(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _rounded(np.average(value, weights=1.5 + np.sin(np.arange(len(value)))))
    return f"{value:.9g}" if isinstance(value, float) else value


def check_mark(idata: xr.DataTree, mark: str, y: NDArray) -> None:
    """Draws with no mark, or with one of another version, are known by their observations alone."""
    is_own = FitRecord.of(idata).is_builders(mark)
    if is_own is None:
        groups: Any = idata.children
        observed = np.ravel(groups.get("observed_data", {}).get("y", y))
        # In single precision, as PyTensor may have held them.
        is_own = np.array_equal(np.sort(observed).astype("float32"), np.sort(y).astype("float32"))
    if not is_own:
        raise ValueError(
            "idata was drawn for another model: its data, family, rate, priors or centre differ "
            "from this one's. Pass the result of this model's fit()."
        )


def _rounded(value: Any) -> str:
    return f"{value:z.5f}"


def _digest(*parts: Any) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:12]
