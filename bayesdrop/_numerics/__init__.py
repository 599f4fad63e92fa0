"""What can be done with any log density? Arrays in, arrays out, and no PyMC."""
