"""What follows a fit: prediction, leave-one-out, the choice of rate, plots."""
