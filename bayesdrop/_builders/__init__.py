"""Models built from arrays and data frames."""
