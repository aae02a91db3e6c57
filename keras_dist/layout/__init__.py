"""The public meshes and layouts, and what is known of a model's variables."""
