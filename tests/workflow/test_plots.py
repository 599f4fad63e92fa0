from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.text import Text
from scipy import stats

import bayesdrop as bd

# The columns have the scale 1.
rng = np.random.default_rng(0)
NAMES = ["größe", "_a/b", r"$\x$"]
X = pd.DataFrame(stats.zscore(rng.normal(size=(80, 3))) * 79 / 80, columns=NAMES)
Y = X.to_numpy() @ [3, -2, 1] + rng.normal(size=80)


def drawn_text(figure):
    figure.canvas.draw()  # Raises if a name is read as mathematics.
    texts = {text.get_text() for text in figure.findobj(Text)}
    plt.close(figure)
    return texts


def test_paths_follow_the_closed_forms_and_show_names_as_typed():
    left, right = bd.plot_paths(bd.GLM(X, Y, rate=0.1, center="mean", prior_scale=10), [0, 0.5])
    gram, target = X.T.to_numpy() @ X.to_numpy(), X.T.to_numpy() @ Y
    for ax, extra in ((left, gram[0, 0] + 0.01), (right, right.lines[0].get_xdata()[-1])):
        ends = [line.get_ydata()[-1] for line in ax.lines[:3]]
        np.testing.assert_allclose(
            ends, np.linalg.solve(gram + extra * np.eye(3), target), rtol=1e-6
        )
    assert set(NAMES) <= drawn_text(left.figure)


def test_logistic_paths_shrink_towards_zero():
    left, _ = bd.plot_paths(bd.GLM(X, Y > 0, family="bernoulli", rate=0.1), [0, 0.3, 0.9])
    assert (np.diff(left.lines[0].get_ydata()) < 0).all()
    plt.close(left.figure)


def test_posteriors_are_overlaid_with_a_legend():
    fits = {
        name: bd.GLM(X, Y, rate=rate).fit(200, random_seed=0)
        for name, rate in (("$none", 0), ("half", 0.5))
    }
    plots = bd.plot_posteriors(fits, ["w"])
    figure = plots.viz["figure"].item()
    assert [len(ax.lines) for ax in figure.axes if ax.lines] == [2, 2, 2]
    texts = drawn_text(figure)
    assert set(fits) <= texts
    assert all(any(name in text for text in texts) for name in NAMES)
    with pytest.raises(TypeError, match="`fits`"):
        bd.plot_posteriors(list(fits.values()))


def test_no_panel_prints_over_another_or_over_the_legend():
    panels = 5
    draws = xr.Dataset({"w": (("chain", "draw", "feature"), rng.normal(size=(1, 50, panels)))})
    draws = draws.assign_coords(chain=[0], draw=range(50), feature=range(panels))
    fit = xr.DataTree.from_dict({"posterior": draws})
    figure = bd.plot_posteriors({"regression VB": fit, "NUTS": fit}).viz["figure"].item()
    figure.canvas.draw()
    boxes = [
        part.get_tightbbox()
        for part in figure.axes + figure.legends
        if part.get_visible() and getattr(part, "axison", True)
    ]
    plt.close(figure)
    assert np.diff(figure.axes[0].lines[0].get_ydata()).min() < 0  # A density, even of few draws.
    assert len(boxes) == panels + 1
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
