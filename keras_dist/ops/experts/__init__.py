"""Sparse mixtures of experts, which run each token only through the experts that it chose."""
