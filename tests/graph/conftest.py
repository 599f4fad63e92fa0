import pytest


@pytest.fixture(autouse=True)
def _every_test(_quadrature_from_seven_terms):
    pass
