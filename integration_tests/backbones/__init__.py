"""Trains a tiny version of every KerasHub backbone on a 2x2 mesh, against one device.

Nothing is imported here, so that a worker can make its virtual devices before KerasHub loads.
"""
