"""A builder's data as settings that JSON can hold and numeric arrays, and back."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesdrop._builders.data.encoding import Encoding
from bayesdrop._builders.data.reading import Data
from bayesdrop._families.response import Response
from bayesdrop._regression.design.matrix import Design
from bayesdrop._regression.design.row_blocks import Rows
from bayesdrop._regression.model.blocks import Factor, Features, Predictor

_SUMMARIES, _CSR = ("center", "mean", "scale"), ("data", "indices", "indptr")


def pack(data: Data) -> tuple[dict[str, Any], dict[str, NDArray]]:
    features, response = data.predictor.features, data.response
    if not features.design.rows.in_memory:
        raise ValueError(
            "A model built on a Dask collection cannot be saved, as the file holds X. Keep "
            "the draws with idata.to_netcdf(path)."
        )
    settings: dict[str, Any] = {"features": asdict(data.encoding), "classes": response.classes}
    settings |= {"never_drop": features.never_drop, "sigma_floor": response.sigma_floor}
    settings |= {"floors": dict(response.floors), "are_counts": response.are_counts}
    Z = features.design.matrix()
    arrays = {f"Z_{part}": getattr(Z, part) for part in _CSR} if sparse.issparse(Z) else {"Z": Z}
    arrays |= {name: getattr(features.design, name) for name in _SUMMARIES}
    arrays |= {"y": response.y, "trials": response.trials, "offset": data.predictor.offset}
    arrays |= {"weights": response.weights if response.is_weighted else None}
    arrays |= {"kept": None if data.kept is None else data.kept.astype(np.int8)}
    arrays |= {"row_labels": data.row_labels}
    if features.gaps is not None and features.gaps.nnz:
        arrays |= {"gaps": np.array(features.gaps.nonzero())}
    factors = data.predictor.factors
    settings["factors"] = [{"name": f.name, "labels": f.labels} for f in factors]
    arrays |= {f"groups_{k}": factor.values for k, factor in enumerate(factors)}
    return settings, {name: values for name, values in arrays.items() if values is not None}


def unpack(settings: dict[str, Any], arrays: dict[str, NDArray]) -> Data:
    encoding, y = Encoding(**settings["features"]), arrays["y"]
    Z: Any = arrays.get("Z")
    if Z is None:
        parts = tuple(arrays[f"Z_{part}"] for part in _CSR)
        Z = sparse.csr_array(parts, shape=(len(y), len(arrays["center"])))
        Z.check_format()
    center, mean, scale = (arrays[name] for name in _SUMMARIES)
    design = Design(Rows.split(Z), center, mean, scale, encoding.entries)
    gaps = None
    if encoding.missing == "center":
        places = tuple(arrays.get("gaps", np.zeros((2, 0), int)))
        shape = len(y), encoding.entries[-1] + 1
        gaps = sparse.csr_array((np.ones(len(places[0])), places), shape)
    features = Features(design, encoding.names, tuple(settings["never_drop"]), gaps)
    factors = [Factor(**f, values=arrays[f"groups_{k}"]) for k, f in enumerate(settings["factors"])]
    weights, offset = arrays.get("weights", np.ones(len(y))), arrays.get("offset", np.zeros(len(y)))
    described = {key: settings[key] for key in ("classes", "sigma_floor", "floors", "are_counts")}
    response = Response(y, weights, offset, arrays.get("trials"), **described)
    kept = arrays["kept"].astype(bool) if "kept" in arrays else None
    predictor = Predictor(features, factors, arrays.get("offset"))
    return Data(encoding, predictor, response, kept=kept, row_labels=arrays.get("row_labels"))
