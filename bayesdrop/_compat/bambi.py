"""What we use of Bambi that it does not promise to keep."""

from typing import Any


def in_bambis_form(backend: Any, idata: Any, *, omit_offsets: bool) -> Any:
    """Draws as Bambi's own `fit` returns them, with the intercept of the uncentred predictors."""
    return backend._clean_results(idata, omit_offsets, include_response_params=False)
