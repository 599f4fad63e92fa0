"""The methods and the options of each, apart from PyMC so that `GLM` can read them too."""

_EVERY = {"initvals", "var_names", "n_masks", "quiet"}
_MCMC = _EVERY | {
    *("tune", "cores", "blas_cores", "mp_ctx", "target_accept", "max_treedepth", "nuts_sampler"),
    *("callback", "compute_convergence_checks", "discard_tuned_samples", "keep_warning_stat"),
    "progressbar_theme",
}
_ITERATIVE = _EVERY | {"covariance", "tolerance", "max_iterations"}
OPTIONS = {
    "nuts": _MCMC | {"nuts", "init", "n_init", "jitter_max_retries", "backend", "compile_kwargs"},
    "step": _MCMC,
    "split_hmc": _MCMC - {"initvals", "n_masks", "target_accept", "max_treedepth", "nuts_sampler"},
    "laplace": _EVERY | {"covariance"},
    "regression_vb": _ITERATIVE,
    "advi": _ITERATIVE,
}
METHODS = ("auto", *OPTIONS)
