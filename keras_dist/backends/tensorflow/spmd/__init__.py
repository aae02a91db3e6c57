"""The partitioner: turns a function on whole tensors into one that works on their shards.

`reader` makes a typed program of a `FunctionDef`, `planner` gives every value a layout by the
`rules`, and `emitter` writes the multi-device function. `program` ties them together.
"""
