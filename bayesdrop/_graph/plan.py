"""Which expectation each density term gets, and what "auto" picks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from pytensor.graph import Variable

from bayesdrop._graph.density import DensityTerm, MaskedDensity
from bayesdrop._graph.evaluation import NotApplicable
from bayesdrop._graph.expectations import strategies
from bayesdrop._graph.expectations.kernel_op import Refined, RowMeans
from bayesdrop.exceptions import UnsupportedModelError

N_MASKS = 1024
_MANY = 16
_BUILDERS: dict[str, Callable[[DensityTerm], Variable]] = {
    "exact": strategies.exact_logp,
    "gaussian": strategies.gaussian_logp,
    "enumerate": strategies.enumerated_logp,
    "rough": strategies.rough_logp,
}


class Plan:
    """A density, and the `expectations` of its terms by name.

    What is `asked` for is one expectation for all, or one for each term that is not left to "auto".
    """

    def __init__(self, density: MaskedDensity, asked: str | Mapping[str, str] = "auto") -> None:
        self.density, self.asked = density, asked
        self.expectations: dict[str, str] = {}
        for term in density.terms:
            how = asked if isinstance(asked, str) else asked.get(term.name, "auto")
            self.expectations[term.name] = _best(term)[0] if how == "auto" else how
        self.sampled = self.terms_by("monte_carlo")

    def terms_by(self, expectation: str) -> list[DensityTerm]:
        return [term for term in self.density.terms if self.expectations[term.name] == expectation]

    def terms_using(self, kernel: type[RowMeans]) -> list[DensityTerm]:
        """The terms whose exact expectation calls a kernel of this kind, and so is costly."""
        return [t for t in self.terms_by("exact") if kernel.calls_in([expected_logp(t, "exact")])]

    @property
    def costly_terms(self) -> list[DensityTerm]:
        """Those whose exact expectation evaluates each row's density at many points."""
        refined, exact = self.terms_using(Refined), self.terms_by("exact")
        return [t for t in exact if t in refined or t.analyses.get("masks of a row", 0) >= _MANY]

    def describe(self) -> str:
        """One name if every term agrees, else a name for each term."""
        used = set(self.expectations.values()) or {"exact"}
        by_term = ", ".join(f"{name}: {how}" for name, how in self.expectations.items())
        return used.pop() if len(used) == 1 else by_term

    def fallback_reasons(self) -> str:
        """A sentence for each term that "auto" has left to Monte Carlo."""
        reasons = (f"{t.name!r} has no exact expectation: {_best(t)[1]}." for t in self.sampled)
        return " ".join(reasons)

    def without_exact(self, name: str, why: str) -> "Plan":
        """From now on "auto" takes the next best expectation of this term. Any other is refused."""
        if self.asked != "auto":
            raise _refusal(self.expectations[name], name, why) from None
        _rule_out_exact(next(term for term in self.density.terms if term.name == name), why)
        return Plan(self.density)


def expected_logp(term: DensityTerm, expectation: str, n_masks: int = N_MASKS) -> Variable:
    """One term's log density averaged over its masks, as a graph of the stand-ins."""
    # The exact one is asked for often, and `_best` keeps it.
    best, found = _best(term) if expectation == "exact" else term.analyses.get("best", (None, None))
    if expectation == best and isinstance(found, Variable):
        return found
    try:
        if expectation == "monte_carlo":
            masks = strategies.sobol_masks(term, n_masks, np.random.default_rng(0))
            return strategies.monte_carlo_logp(term, masks)
        return _BUILDERS[expectation](term)
    except NotApplicable as why:
        raise _refusal(expectation, term.name, why) from None


def _best(term: DensityTerm) -> tuple[str, Any]:
    """An exact expectation's name and graph, or "monte_carlo" and why there is none."""
    if "best" not in term.analyses:
        try:
            term.analyses["best"] = "exact", strategies.exact_logp(term)
        except NotApplicable as no_formula:
            _rule_out_exact(term, str(no_formula))
    return term.analyses["best"]


def _rule_out_exact(term: DensityTerm, why: str) -> None:
    try:
        term.analyses["best"] = "enumerate", strategies.enumerated_logp(term, strategies.CHEAP_WORK)
    except NotApplicable as no_table:
        term.analyses["best"] = "monte_carlo", f"{why}, and {no_table}"


def _refusal(expectation: str, name: str, why: object) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"expectation={expectation!r} does not apply to {name!r}: {why}. With expectation='auto', "
        "`bd.sample()` finds a route that does."
    )
