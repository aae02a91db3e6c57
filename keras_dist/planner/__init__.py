"""Choosing every layout of a step: strategies, their costs, and the solver."""
