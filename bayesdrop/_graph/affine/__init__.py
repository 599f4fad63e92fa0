"""Writing a predictor as its test-stage value plus independent dropout terms."""
