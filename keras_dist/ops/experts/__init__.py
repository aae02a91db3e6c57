"""Mixtures of experts: each token meets only the experts that it has chosen."""
