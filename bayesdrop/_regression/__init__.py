"""Generalised linear models with dropout, fitted without a computational graph."""
