"""Plain descriptions of meshes and layouts, and their arithmetic. No Keras, no backend."""
