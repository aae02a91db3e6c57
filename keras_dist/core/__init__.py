"""Pure values and their arithmetic: meshes, specs, axis roles, op rules, hardware and errors."""
