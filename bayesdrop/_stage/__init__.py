"""How do draws become predictions and scores? Written once, for every route, and with no PyMC."""
