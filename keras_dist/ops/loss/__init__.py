"""The output projection and its loss, computed in tiles so that the logits never exist."""
