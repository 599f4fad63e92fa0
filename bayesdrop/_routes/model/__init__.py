"""The route of any PyMC model: its predictors, its knobs, and refits to its folds."""
