"""What is E g(h)? Mask laws, a predictor's terms, and the expectations over them."""
