"""Sharding rules for matmuls and einsum."""

from keras_dist.backends.tensorflow.spmd.ir import Op, Value
from keras_dist.backends.tensorflow.spmd.rules.rule import LoweredRule, rule_for
from keras_dist.core.op_rules import Factor


@rule_for("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(op: Op) -> LoweredRule:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    left = "ki" if op.attrs[flags[0]].b else "ik"
    right = "jk" if op.attrs[flags[1]].b else "kj"
    return _from_equation(op, [f"...{left}", f"...{right}"], "...ij")


@rule_for("Einsum")
def _einsum(op: Op) -> LoweredRule:
    inputs, output = op.attrs["equation"].s.decode().split("->")
    return _from_equation(op, inputs.split(","), output)


def _from_equation(op: Op, inputs: list[str], output: str) -> LoweredRule:
    diagonal = {letter for term in (*inputs, output) for letter in term if term.count(letter) > 1}

    def factors(term: str, value: Value) -> list[Factor | None]:
        before, _, after = term.partition("...")
        # The dimensions of an ellipsis are numbered from its end, as broadcasting aligns them.
        ellipsis = range(len(before) + len(after) - value.rank, 0)
        return [None if factor in diagonal else factor for factor in (*before, *ellipsis, *after)]

    operands = list(map(factors, inputs, op.inputs))
    return LoweredRule(operands, [factors(output, op.outputs[0])], "AddN")
