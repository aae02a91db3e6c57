"""What we know of the layers of Keras and KerasHub, and how their calls reach `ops`."""
