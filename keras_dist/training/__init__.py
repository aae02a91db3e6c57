"""The train, test and predict steps, their entry points, and fitting them into device memory."""
