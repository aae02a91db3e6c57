"""The sharding rules of ops. An op without one runs once, on all-gathered inputs.

`rules_test.py` checks each of them against one device, and fails if one has no case.
"""

from keras_dist.backends.tensorflow.spmd.ir import Op
from keras_dist.backends.tensorflow.spmd.rules import (  # noqa: F401
    elementwise,
    images,
    indexing,
    products,
    random,
    reductions,
    shapes,
    slices,
)
from keras_dist.backends.tensorflow.spmd.rules.rule import RULES, LoweredRule


def rule_of(op: Op) -> LoweredRule | None:
    make = RULES.get(op.type)
    if make is None or any(value.info.shape is None for value in op.inputs + op.outputs):
        return None
    rule = make(op)
    return rule and rule.bind(op)
