"""Finding the logits that reach a step's loss, so that `ops.loss` can compute it in tiles."""
