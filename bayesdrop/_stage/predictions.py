"""How every route hands its predictions to ArviZ: the rows' labels, and the groups."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._numerics.labels import index_of


def row_labels(rows: Any) -> NDArray | None:
    """Those of a table's index, if it has one."""
    index = index_of(rows)
    return None if index is None else index_labels(index)


def index_labels(index: pd.Index) -> NDArray | None:
    """In a form that netCDF holds; None if they do not tell every row apart."""
    if index.nlevels > 1 or index.hasnans:
        return None
    labels = np.asarray(index)
    if labels.dtype.kind == "O":
        labels = np.asarray(pd.Index(labels).infer_objects())
    if labels.dtype.kind not in "iufM":
        labels = np.array([str(label) for label in labels], str)
    return labels if pd.Index(labels).is_unique else None


def extended(idata: xr.DataTree, predictions: xr.DataTree) -> xr.DataTree:
    """`idata` with the groups of `predictions`, in place. It keeps its own record of the data."""
    for name, group in predictions.children.items():
        if name not in {"observed_data", "constant_data"} & idata.children.keys():
            idata[name] = group.to_dataset()
    return idata
