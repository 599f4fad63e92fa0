"""Which setting predicts best? Folds, scorers, the search, its rule and its result."""
