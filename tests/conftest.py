import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
os.environ.setdefault("MPLBACKEND", "Agg")
# Compiling makes millions of objects. Collecting them, and recording where each graph node was
# made, take about a tenth of a fit's profile under the defaults.
gc.set_threshold(100_000)
os.environ.setdefault("PYTENSOR_FLAGS", "traceback__limit=0")


@pytest.fixture
def data_dir():
    """The folder of evaluation data that no package ships."""
    if not os.environ.get("BAYESDROP_DATA"):
        pytest.skip("set BAYESDROP_DATA to the folder of evaluation data")
    return Path(os.environ["BAYESDROP_DATA"])


@pytest.fixture
def chosen_method(monkeypatch):
    """`bd.sample`, with NUTS and the step only saying that they were chosen."""
    from xarray import Dataset, DataTree

    import bayesdrop as bd

    for name in ("nuts", "step"):
        result = DataTree.from_dict({"posterior": Dataset(attrs={"method": name})})
        monkeypatch.setattr(f"bayesdrop._inference.sample.run_{name}", lambda *_, r=result: r)
    return lambda **options: bd.sample(**options).posterior.attrs["method"]
