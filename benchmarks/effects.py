"""What a fixed rate does to credible and predictive intervals, and to totals."""

import numpy as np

import bayesdrop as bd

RATES = (0.0, 0.1, 0.3, 0.5)


def show(label: str, values: list, digits: int) -> None:
    """One row of means over the first axis, with standard errors."""
    means, errors = np.mean(values, 0), np.std(values, 0, ddof=1) / np.sqrt(len(values))
    cells = (f"{m:.{digits}f} ± {e:.{digits}f}" for m, e in zip(means, errors, strict=True))
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def coverage(rng: np.random.Generator) -> np.ndarray:
    """Percentages inside 90% intervals: of the true coefficients, and of new y under each noise."""
    X, w = rng.normal(size=(200, 5)), rng.normal(size=5)
    y = X @ w + rng.normal(size=200)
    found = []
    for rate in RATES:
        glm = bd.GLM(X[:100], y[:100], rate=rate)
        idata = glm.fit(500, chains=1, random_seed=rng)
        pairs = [(each.posterior["w"], w) for each in (idata, glm.calibrated(idata))] + [
            (glm.predict(idata, X[100:], noise=noise, random_seed=rng).predictions["y"], y[100:])
            for noise in ("posterior", "loo")
        ]
        bounds = [np.quantile(draws[0], [0.05, 0.95], axis=0) for draws, _ in pairs]
        found.append(
            [np.mean((lo < t) & (t < hi)) for (lo, hi), (_, t) in zip(bounds, pairs, strict=True)]
        )
    return 100 * np.transpose(found)


def totals(rng: np.random.Generator, family: str) -> list[float]:
    """The fitted means' total, as a percentage of that of y."""
    X = rng.normal(size=(400, 4))
    mean = np.exp(X @ [2, -1, 1, 0.5] / 3 - 2 * (family == "bernoulli"))
    y = rng.poisson(mean) if family == "poisson" else rng.random(400) < mean / (1 + mean)
    found = []
    for rate in RATES:
        glm = bd.GLM(X, y, family=family, rate=rate)
        idata = glm.fit(200, chains=1, method="laplace", random_seed=rng)
        found.append(100 * float(glm.predict(idata).posterior_predictive["mu"].mean()) / y.mean())
    return found


def main() -> None:
    print(f"| rate | {' | '.join(map(str, RATES))} |")
    rng = np.random.default_rng(0)
    covered = np.array([coverage(rng) for _ in range(100)])
    labels = "coefficients", "calibrated", 'new y, noise="posterior"', 'new y, noise="loo"'
    for k, label in enumerate(labels):
        show(label, covered[:, k], 1)
    for family in "poisson", "bernoulli":
        show(f"total, {family}", [totals(rng, family) for _ in range(5)], 1)


if __name__ == "__main__":
    main()
