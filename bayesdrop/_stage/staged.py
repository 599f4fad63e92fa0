"""A result before and after its test stage, and the calibration that `noise` asks of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import xarray as xr

from bayesdrop._numerics.arguments import check_choice
from bayesdrop._stage.calibration import Calibration
from bayesdrop._stage.record import FitRecord, amend_record
from bayesdrop.exceptions import _warn

FITTED_GROUP = "dropout_posterior"  # where a result keeps its fit, once `posterior` is calibrated


def calibration_of(idata: xr.DataTree, noise: str, find: Callable[[], Calibration]) -> Calibration:
    """The one that `noise` asks for: the draws' own, or else that of `find`."""
    if check_noise(noise) == "posterior":
        return Calibration()
    calibration = FitRecord.of(idata).calibration
    if calibration is None:
        calibration = find()
        if calibration.source == "folds":  # too costly to find twice
            amend_record(idata, calibration=calibration)
    return calibration.announced()


@contextmanager
def sparing_draws(idata: xr.DataTree) -> Iterator[None]:
    """Nothing that befalls a fit's calibration may cost its draws. It is tried again on need."""
    try:
        yield
    except KeyboardInterrupt:
        idata["posterior"].attrs["interrupted"] = 1
        _warn("Interrupted while calibrating the predictions. The draws themselves are complete.")
    except Exception as error:
        _warn(
            f"The draws are complete, but calibrating them failed ({type(error).__name__}: "
            f"{error}). Predictions will raise that error, unless they have noise='posterior'."
        )


def with_stage(idata: xr.DataTree, draws: xr.Dataset, left: Calibration) -> xr.DataTree:
    """A new tree whose posterior is `draws`, with what is `left` to do, and which keeps the fit."""
    tree = idata.copy()
    tree[FITTED_GROUP] = idata["posterior"].to_dataset().copy()
    tree["posterior"] = draws.assign_attrs(idata["posterior"].attrs)
    amend_record(tree, calibration=left)
    return tree


def is_calibrated(idata: xr.DataTree) -> bool:
    has_draws = isinstance(idata, xr.DataTree) and "posterior" in idata.children
    return has_draws and getattr(FitRecord.of(idata).calibration, "is_applied", False)


def as_fitted(idata: xr.DataTree) -> xr.DataTree:
    """`idata` itself, or if it has been calibrated a tree with the fit's own draws."""
    if not is_calibrated(idata):
        return idata
    if FITTED_GROUP not in idata.children:
        raise ValueError(
            f"`idata` is calibrated, and has lost its `{FITTED_GROUP}`, which this call needs. "
            "Pass the whole result."
        )
    tree = idata.drop_nodes(FITTED_GROUP)
    tree["posterior"] = idata[FITTED_GROUP].to_dataset()
    return tree


def check_noise(noise: Any) -> str:
    return check_choice("noise", noise, ("loo", "posterior"))
