"""The expected log-likelihood of a Bambi model, from Bambi's own density."""

import numpy as np

from tests.oracles import expectation, interpreted


def bambis_enumerated(spec, terms, point, rate=0.3):
    """Over every mask of the named terms, each of which drops to its mean."""
    plain = spec.backend.model
    loglik = interpreted(plain, plain.observedlogp)
    common = spec.parameters[spec.family.likelihood.parent].common_terms

    def thinned(z):
        moved = point | {t: point[t] * m for t, m in zip(terms, z, strict=True)}
        # An ordinal family has no intercept, so what the terms' means lose goes to its thresholds.
        for name in (name for name in point if name.startswith("threshold")):
            shift = sum(np.sum(common[t].data.mean(0) * (moved[t] - point[t])) for t in terms)
            first = np.arange(len(point[name])) == 0
            moved[name] = point[name] + shift * (first if "ordered" in name else 1)
        return loglik(moved)

    return expectation(thinned, [rate] * len(terms))
