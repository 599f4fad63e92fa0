"""What is to be fitted: the blocks of a predictor, the problem, and a setting."""
