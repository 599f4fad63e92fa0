"""Draws from the posterior, by the methods that compile no graph."""
