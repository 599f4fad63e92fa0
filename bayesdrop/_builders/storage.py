"""One netCDF file for a builder and its draws. `bayesdrop.load` documents the format."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from bayesdrop._builders.migrations import MIGRATIONS
from bayesdrop._numerics.waiting import held_interrupts

FORMAT_VERSION = len(MIGRATIONS) + 1
_GROUP = "bayesdrop"
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

StrPath = str | os.PathLike[str]


def write(
    path: StrPath,
    kind: str,
    settings: Mapping[str, Any],
    arrays: Mapping[str, NDArray],
    idata: xr.DataTree,
) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the old one intact."""
    tree = idata.copy()
    for node in tree.subtree:
        node.attrs = {name: _storable(value) for name, value in node.attrs.items()}
    variables = {
        name: ([f"{name}_dim_{axis}" for axis in range(values.ndim)], values)
        for name, values in arrays.items()
    }
    attrs = {"format_version": FORMAT_VERSION, "kind": kind, "settings": json.dumps(settings)}
    tree[_GROUP] = xr.Dataset(variables, attrs=attrs)
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        kind_of_error = IsADirectoryError if target.is_dir() else OSError
        raise kind_of_error(f"Cannot save to {target}, which is not an ordinary file.")
    try:
        _replace(target, tree)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(target)) from error


def _replace(target: Path, tree: xr.DataTree) -> None:
    # Only its owner can enter the folder, so the draft is never more public than the target.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".bayesdrop") as folder:
        draft = Path(folder) / "draft.nc"
        with held_interrupts():
            tree.to_netcdf(draft, engine="h5netcdf")
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            with suppress(PermissionError, AttributeError):  # Not our group, or Windows.
                os.chown(draft, -1, target.stat().st_gid)
            shutil.copymode(target, draft)
        draft.replace(target)


def read(path: StrPath) -> tuple[str, dict[str, Any], dict[str, NDArray], xr.DataTree]:
    """The kind, settings, arrays and draws that `write` was given."""
    path = Path(path).expanduser()
    foreign = ValueError(f"{path} was not written by bayesdrop's .save(): it holds no model.")
    with path.open("rb") as file:
        start = file.read(len(_HDF5_SIGNATURE))
    if not _HDF5_SIGNATURE.startswith(start):
        raise foreign
    try:
        with held_interrupts():
            tree = xr.load_datatree(path, engine="h5netcdf", phony_dims="sort")
    except (OSError, KeyError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if _GROUP not in tree.children or "format_version" not in tree[_GROUP].attrs:
        raise foreign
    attrs = tree[_GROUP].attrs
    if attrs["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {attrs['format_version']}, newer than the version "
            f"{FORMAT_VERSION} that this release reads. Upgrade bayesdrop."
        )
    arrays = {str(name): values.to_numpy() for name, values in tree[_GROUP].data_vars.items()}
    settings = json.loads(attrs["settings"])
    for migrate in MIGRATIONS[attrs["format_version"] - 1 :]:
        migrate(settings, arrays)
    return attrs["kind"], settings, arrays, tree.drop_nodes(_GROUP)


def _storable(value: Any) -> Any:
    """netCDF attributes hold only text and numbers."""
    if isinstance(value, str) or np.asarray(value).dtype.kind in "iufU":
        return value
    return json.dumps(value, default=str)
