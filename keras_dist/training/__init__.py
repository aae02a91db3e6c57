"""The step: batches in, transforms applied in order, compiled."""
