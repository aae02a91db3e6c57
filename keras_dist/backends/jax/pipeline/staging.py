"""The `Pipelines` protocol: evaluates a traced call, with its runs of blocks as pipelines."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from keras_dist.backends.jax import arrays
from keras_dist.backends.jax.flops import Equation
from keras_dist.backends.jax.jaxprs import behind, evaluate, value_of, variables_of, with_arguments
from keras_dist.backends.jax.pipeline.lanes import Lanes
from keras_dist.backends.jax.pipeline.runs import MARK, Run, Runs
from keras_dist.backends.jax.pipeline.segments import Program
from keras_dist.backends.jax.pipeline.units import Unit, compute_outputs
from keras_dist.backends.pipelines import Blocks, Cut, Staged
from keras_dist.backends.step_protocol import Keep
from keras_dist.core.types import Tensor


def marking(number: int) -> AbstractContextManager[object]:
    return jax.named_scope(f"{MARK}{number}")


def rehearse(step: Callable[[], None]) -> None:
    jax.make_jaxpr(step)()


def read(
    function: Callable[..., list[Tensor]], tensors: Sequence[Tensor], blocks: Blocks
) -> tuple[Program, list[Tensor] | Exception]:
    errors = []

    @functools.wraps(function)
    def until_it_fails() -> list[Tensor]:
        try:
            return function(*tensors)
        except Exception as error:  # noqa: BLE001
            errors.append(error)
            return []

    closed = jax.make_jaxpr(until_it_fails)()
    zeros = [jnp.zeros(x.shape, x.dtype) for x in closed.out_avals]
    return _program(closed, blocks), errors[0] if errors else zeros


def _program(closed: core.ClosedJaxpr, blocks: Blocks) -> Program:
    given = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    weights = {var: blocks.weights[id(x)] for var, x in given.items() if id(x) in blocks.weights}
    constants = {var: x for var, x in given.items() if not arrays.is_traced(x)}
    return Program(closed.jaxpr, weights, constants)


def run(
    function: Callable[..., list[Tensor]],
    tensors: Sequence[Tensor],
    blocks: Blocks,
    microbatch: Any,
    cut: Cut,
    keep: Keep,
) -> tuple[list[Tensor], list[Staged]]:
    closed, lanes, staged = jax.make_jaxpr(with_arguments(function, tensors))(), Lanes(cut), []
    program, jaxpr = _program(closed, blocks), closed.jaxpr
    values, pending = dict(zip(jaxpr.constvars, closed.consts, strict=True)), list(jaxpr.eqns)
    runs = Runs(program, microbatch, blocks.names, lanes)
    for found in runs:
        own = {id(equation) for segment in found.segments for equation in segment.equations}
        if not own <= set(map(id, pending)):  # Another run needed some of its blocks.
            continue
        pending = _up_to(found, runs, program, pending, values)
        read = set(variables_of([*jaxpr.outvars, *(x for e in pending for x in e.invars)]))
        wanted = {
            x: (
                [n for n, y in enumerate(x.outputs) if y in read and y not in values],
                runs.late_operands(x),
            )
            for x in found.segments
        }
        unit = Unit(found, program, values, wanted, lanes)
        unit.run(keep)
        staged.append(Staged([x.name for x in found.segments], unit.schedule, unit.mixing()))
    evaluate(jaxpr, pending, values)
    return [value_of(x, values) for x in jaxpr.outvars], staged


def _up_to(
    found: Run, runs: Runs, program: Program, pending: list[Equation], values: dict[Any, Tensor]
) -> list[Equation]:
    """Evaluates all that a run reads, and its early outputs. Returns the equations after it."""
    inside = {x for segment in found.segments for x in segment.outputs}
    for segment in found.segments:
        before = behind(pending, segment.inputs, inside)
        evaluate(program.jaxpr, before, values)
        done = set(map(id, before + segment.equations))
        pending = [equation for equation in pending if id(equation) not in done]
        early = [n for n, x in enumerate(segment.outputs) if not runs.is_late(x)]
        compute_outputs(segment, early, values, {})
    return pending
