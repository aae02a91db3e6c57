"""Placeholders for cuDNN's kernels, so that a step compiles on a machine with no GPU."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from jax.interpreters.mlir import ir

OPTIONS = {"xla_gpu_mock_custom_calls": True}
"""Makes XLA accept custom calls that it does not know."""
NOTE = (
    "cuDNN cannot compile without a GPU, so a call with the same operands, results and about the "
    "same workspace stands in for each of its kernels."
)
_CUDNN, _STAND_IN = "__cudnn$fmha", "stand_in_for_cudnn_fmha"


def cudnn_calls(module: Any) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and _target(op).startswith(_CUDNN):
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


@contextlib.contextmanager
def in_place_of(calls: list[Any]) -> Iterator[None]:
    """Temporarily replaces cuDNN calls with placeholders in their module."""
    before = [(op, _target(op), op.results[-1].type) for op in calls]
    for op, target, workspace in before:
        with op.context, op.location:
            size = _workspace_bytes(op) if "Backward" in target else 0
            kind = ir.RankedTensorType.get([size], workspace.element_type)
        _change(op, target.replace(_CUDNN, _STAND_IN), kind)
    try:
        yield
    finally:
        for op, target, workspace in before:
            _change(op, target, workspace)


def _target(op: Any) -> str:
    return op.attributes["call_target_name"].value


def _change(op: Any, target: str, workspace: Any) -> None:
    op.attributes["call_target_name"] = ir.StringAttr.get(target, op.context)
    op.results[-1].set_type(workspace)


def _workspace_bytes(op: Any) -> int:
    """Sizes cuDNN 9.26's workspace: float32 query gradients, and key and value ones per head."""
    query, key, value, statistics = (x.type.shape for x in list(op.operands)[:4])
    keys = (math.prod(key) + math.prod(value)) * query[2] // key[2]
    each = 4 if "Bias" in _target(op) else 2 * (query[2] > key[2])
    return 4 * (math.prod(query) + math.prod(statistics)) + each * keys
