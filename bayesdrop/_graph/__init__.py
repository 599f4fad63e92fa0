"""The dropout node, the analysis of PyTensor graphs, and the model transforms."""
