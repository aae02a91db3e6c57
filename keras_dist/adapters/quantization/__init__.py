"""Quantizes layers without ever holding their float weights together."""
