"""The train, test and predict steps, the ways into them, and fitting them to the memory."""
