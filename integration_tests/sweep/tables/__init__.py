"""The cases. Each module has a generator `cases()`."""
