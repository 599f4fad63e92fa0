"""`make demo`: two models on real data, each beside its tuned peer without dropout.

Every rate and prior is chosen on the training rows, and the held-out rows are scored once.
"""

from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegressionCV, RidgeCV

import bayesdrop as bd
from models import logistic, sparse_text

PLOT = Path("output", "demo.png")


def fit_tumours(draws, n_junk):
    """The weights without dropout and with it; each row's log loss under those, and under L2."""
    X, y = logistic.load(n_junk=n_junk)
    X_test, y_test = logistic.load(n_junk=n_junk, held_out=True)
    print(f"\n1. Breast cancer: {len(y)} training rows, {X.shape[1]} features, {n_junk} junk")
    print("Choosing each rate's prior by cross-validation. A first run compiles the kernel.")
    scores = bd.GLM(X, y, family="bernoulli", center="mean").rate_selection.table
    print(scores.round(2))
    weights, losses = {}, {}
    for rate in (0.0, scores["elpd"].drop(0.0).idxmax()):
        label = f"rate {rate:g}"
        print(f"\nNUTS at {label}")
        model = logistic.build(X, y, rate, scores.loc[rate, "scale"])
        idata = bd.sample(draws, model=model, random_seed=0)
        print(az.summary(idata, coords={"feature": [*X.columns[:3], *X.columns[-3:]]}))
        posterior = az.extract(idata)
        p = expit(posterior["intercept"].values + X_test.to_numpy() @ posterior["w"].values)
        losses[label] = -np.log(np.where(y_test, p.mean(axis=1), (1 - p).mean(axis=1)))
        weights[label] = posterior["w"].mean("sample").values
    # Averaging over a wide posterior predicts poorly, so rate 0 alone would flatter dropout.
    point = LogisticRegressionCV(alphas=np.logspace(4, -4, 17), scoring="neg_log_loss").fit(X, y)
    p = point.predict_proba(X_test)[:, 1]
    return weights, pd.DataFrame({"tuned L2": -np.log(np.where(y_test, p, 1 - p))} | losses)


def fit_reviews(draws, n_words):
    """The held-out squared error of each review, under ridge and under dropout."""
    X, y, words = sparse_text.load(n_words)
    X_test, y_test, _ = sparse_text.load(n_words, held_out=True)
    print(f"\n2. Amazon food reviews: {len(y):,} training rows, {len(words):,} words")
    print("Choosing ridge's penalty, and dropout's rate and prior, by leave-one-out.")
    ridge = RidgeCV(np.geomspace(1, 1e4, 33)).fit(X, y)
    scores = bd.GLM(X, y, center=None).rate_selection.table
    print(scores.round(3))
    rate = scores["elpd"].drop(0.0).idxmax()
    print(f"\nNUTS at rate {rate:g}")
    model = sparse_text.build(X, y, words, rate, scores.loc[rate, "scale"])
    mean = bd.sample(draws, model=model, random_seed=0).posterior.mean(("chain", "draw"))
    predictions = {
        "ridge": ridge.predict(X_test),
        f"rate {rate:g}": mean["intercept"].item() + X_test @ mean["w"].values,
    }
    return pd.DataFrame(predictions).sub(y_test, axis=0) ** 2


def verdict(title, losses, peer):
    """Compare dropout, the last column of `losses`, with a peer's column, row by row."""
    dropout = losses.columns[-1]
    gap = losses[dropout] - losses[peer]
    if abs(gap.mean()) <= 2 * gap.sem():
        outcome = "no clear difference"
    else:
        outcome = "dropout wins" if gap.mean() < 0 else "dropout loses"
    return (
        f"{title} on {len(gap)} held-out rows: {peer} {losses[peer].mean():.4f}, "
        f"{dropout} {losses[dropout].mean():.4f}\n"
        f"  difference {gap.mean():+.4f} ± {gap.sem():.4f} (standard error): {outcome}"
    )


def plot(weights, n_junk, losses):
    figure, axes = plt.subplots(1, 3, figsize=(12, 4), width_ratios=[5, 3, 2], layout="constrained")
    for label, w in weights.items():
        axes[0].plot(w, ".", label=label)
    axes[0].axvspan(len(w) - n_junk - 0.5, len(w), color="0.93", zorder=0, label="junk features")
    axes[0].set(title="Breast cancer weights", xlabel="feature", ylabel="posterior mean")
    axes[0].legend()
    for ax, (title, loss) in zip(axes[1:], losses.items(), strict=True):
        colors = [*["0.6", "C0"][: loss.shape[1] - 1], "C1"]
        ax.bar(loss.columns, loss.mean(), yerr=loss.sem(), color=colors)
        ax.set(title=title, ylabel="held-out mean ± standard error")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=120)
    plt.close(figure)


def main(draws=500, n_junk=200, n_words=1000):
    weights, log_loss = fit_tumours(draws, n_junk)
    losses = {"Tumours: log loss": log_loss, "Reviews: squared error": fit_reviews(draws, n_words)}
    plot(weights, n_junk, losses)
    print("\nResults (lower is better)")
    for title, loss in losses.items():
        for peer in loss.columns[:-1]:
            print(verdict(title, loss, peer))
    print(f"Plot: {PLOT}")


if __name__ == "__main__":
    main()
