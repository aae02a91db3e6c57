"""Reading JSON that people edit, and writing a file atomically."""
