"""A density term as one scalar formula, which every row evaluates at its own predictors."""
