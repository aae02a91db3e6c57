"""A model's variables, their keys and optimizer slots, and moving them onto a mesh."""
