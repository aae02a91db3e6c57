"""The public meshes, layouts and layout map, and the layout file."""
