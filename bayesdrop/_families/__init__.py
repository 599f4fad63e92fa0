"""What is this likelihood? One `Family` for each."""
