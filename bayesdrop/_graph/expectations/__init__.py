"""The ways to average a model's density term over its masks."""
