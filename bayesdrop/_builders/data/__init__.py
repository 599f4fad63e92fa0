"""Reading the user's data, whatever holds them."""
