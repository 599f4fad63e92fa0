"""The posterior's density and mode, in closed form or by optimisation."""
