"""Fused attention on one device: the libraries' kernels, and how a mask reaches them."""
