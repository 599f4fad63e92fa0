"""Samplers and approximations for the dropout posterior."""
