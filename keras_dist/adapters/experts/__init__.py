"""Layers of experts: ours, and those of KerasHub."""
