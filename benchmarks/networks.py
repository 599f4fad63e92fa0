"""`MLP` on the standard splits of four regression sets, beside published Monte Carlo dropout.

The rate is chosen by leave-one-out on each split's training rows. Scores are kept in
output/networks.csv, so an interrupted run goes on where it stopped.
"""

import argparse
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import bayesdrop as bd

RATES = (0.0, 0.005, 0.05)
SAMPLING = {"draws": 100, "tune": 300, "chains": 1, "max_treedepth": 6, "progressbar": False}
# Test RMSE and log-likelihood over 20 splits, from the README of yaringal/DropoutUncertaintyExps.
PUBLISHED = {
    "yacht": (0.67, -1.25),
    "energy": (0.54, -1.21),
    "concrete": (4.82, -2.93),
    "wine-quality-red": (0.62, -0.93),
}
SCORES = Path("output/networks.csv")


def score(folder: Path, name: str, split: int, rate: float) -> dict:
    X = pd.read_csv(folder / f"{name}.csv")
    y = X.pop("y").to_numpy()
    test = np.isin(X.index, np.loadtxt(folder / f"{name}-test-rows.csv", delimiter=",")[split])
    mlp = bd.MLP(X[~test], y[~test], rate=rate)
    idata = mlp.fit(random_seed=split, quiet=True, **SAMPLING)
    loo = mlp.loo(idata)
    mu = mlp.predict(idata, X[test]).predictions["mu"].to_numpy()[0]
    return {
        "loo": loo.elpd,
        "high_k": float((loo.pareto_k > loo.good_k).mean()),
        "rmse": np.sqrt(np.mean((mu.mean(0) - y[test]) ** 2)),
        "loglik": mlp.score(idata, X[test], y[test]).elpd / test.sum(),
    }


def summarise(scores: pd.DataFrame) -> None:
    for name, rows in scores.groupby("set", sort=False):
        rows = rows.groupby("split").filter(lambda split: len(split) == len(RATES))
        chosen = rows.loc[rows.groupby("split")["loo"].idxmax()]
        print(f"{name}: {len(chosen)} splits, chosen rates {chosen['rate'].tolist()}")
        print(f"  rows with a high Pareto k: {rows['high_k'].mean():.0%}")
        print("  published    RMSE {:.2f}, log-likelihood {:.2f}".format(*PUBLISHED[name]))
        for label, part in [
            ("chosen", chosen),
            *((f"rate {r:g}", p) for r, p in rows.groupby("rate")),
        ]:
            rmse, loglik = (
                f"{part[k].mean():.2f} ± {part[k].sem():.2f}" for k in ("rmse", "loglik")
            )
            print(f"  {label:<12} RMSE {rmse}, log-likelihood {loglik}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=3, choices=range(21), metavar="0..20")
    splits = parser.parse_args().splits
    if not os.environ.get("BAYESDROP_DATA"):
        raise SystemExit("Skipped: set BAYESDROP_DATA to the folder of evaluation data.")
    # The share of high Pareto k is printed instead.
    warnings.filterwarnings("ignore", "Estimated shape parameter")
    rows = pd.read_csv(SCORES).to_dict("records") if SCORES.exists() else []
    SCORES.parent.mkdir(exist_ok=True)
    done = {(row["set"], row["split"], row["rate"]) for row in rows}
    for case in ((n, s, r) for s in range(splits) for n in PUBLISHED for r in RATES):
        if case not in done:
            keys = dict(zip(("set", "split", "rate"), case, strict=True))
            rows.append(keys | score(Path(os.environ["BAYESDROP_DATA"]), *case))
            pd.DataFrame(rows).to_csv(SCORES, index=False)
    summarise(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
