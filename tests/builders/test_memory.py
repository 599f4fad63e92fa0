"""Whatever the limits allow fits in the memory that they count."""

import tracemalloc

import numpy as np
import pytest

import bayesdrop as bd
from bayesdrop._stage.calibration import Calibration, Shift
from bayesdrop._stage.record import amend_record
from tests.builders.data import table

ROWS, DRAWS = 600, 400
CALLS = {
    "predict": lambda glm, idata, X, groups: glm.predict(idata, X, **groups),
    "new groups": lambda glm, idata, X, groups: glm.predict(
        idata, X, **{name: np.arange(ROWS) for name in groups}
    ),
    "loo": lambda glm, idata, *_: glm.loo(idata),
    "loo_pit": lambda glm, idata, *_: glm.loo_pit(idata),
    "compute_log_likelihood": lambda glm, idata, *_: glm.compute_log_likelihood(idata),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Pareto", "ignore:The categorical likelihood")
@pytest.mark.parametrize(
    ("family", "weights"), [("normal", 1), ("poisson", 2), ("ordinal", 1), ("categorical", 1)]
)
def test_each_calls_peak_is_within_its_count(family, weights, monkeypatch):
    X, y, _ = table(family, ROWS)
    groups = {} if family == "categorical" else {"groups": np.arange(ROWS) % 20}
    glm = bd.GLM(X, y, family=family, rate=0.1 * bool(groups), weights=weights, **groups)
    method = "auto" if family == "normal" else "laplace"
    idata = glm.fit(DRAWS, chains=1, method=method, random_seed=0)
    if family == "normal":  # as in a wide model
        amend_record(
            idata, calibration=Calibration(shifts={"sigma": Shift()}, source="folds", spread=0.5)
        )
    counted = []
    monkeypatch.setattr("bayesdrop._builders.base.check_rows", lambda *size: counted.append(size))
    monkeypatch.setattr("bayesdrop._numerics.blocks._VALUES_AT_ONCE", DRAWS * ROWS // 50)
    CALLS["new groups"](glm, idata, X, groups)  # What is found once does not grow with the rows.
    for name, call in CALLS.items():
        tracemalloc.start()
        call(glm, idata, X, groups)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        # Half an array allows for the data, the draws and one block.
        assert peak / (8 * DRAWS * ROWS) < counted[-1][2] + 0.5, name
