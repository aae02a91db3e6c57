"""Compares every op, layer, loss, metric and optimizer of Keras on a mesh with one device.

Run `python -m integration_tests.sweep --help` from the repository root.
"""
