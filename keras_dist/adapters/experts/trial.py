"""Checks that a block of experts still computes what its entry in the registry says.

A tiny block of the same class runs twice: as KerasHub wrote it, and with our sparse experts. So a
release may change the class's code freely, and only a change of its results costs the fast path.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from keras_dist import compat
from keras_dist.adapters import overrides, registry
from keras_dist.backends import backend
from keras_dist.core.types import Nested
from keras_dist.runtime.trace import tracing

# Few tokens take the path that compiles fastest. Their magnitudes vary, to expose any clamping.
_EXPERTS, _WIDTH, _TOKEN_SCALES = 64, 8, (0.1, 0.5, 1, 3, 10, 50)


def obstacle(block: keras.Layer) -> str | None:
    """Returns why a registered block must run its own code for all experts, if it must."""
    kind, entry = registry.find(block)
    bank, router = (getattr(block, name or "", None) for name in (entry.bank, entry.router))
    if (bank_class := registry.bank_class_of(bank)) is None:
        return f"its `{entry.bank}` is not the layer that keras-dist knows"
    parts: list[tuple[Any, type]] = [(block, kind), (bank, bank_class)]
    if router:
        parts.append((router, next(x for x in type(router).__mro__ if "call" in vars(x))))
    for part, base in parts:
        if cause := overrides.obstacle(part, base, "call"):
            return f"in {part.name!r}, {cause}"
        if part is not block and type(part).__call__ is not keras.Layer.__call__:
            return f"{type(part).__name__} overrides `__call__`"
    if parts[1][0].activity_regularizer is not None:
        return "the experts' outputs have a regularizer"
    if not overrides.is_from_keras(getattr(bank, "activation", keras.ops.silu)):
        return "the experts' activation is not one of Keras's"
    code = tuple(getattr(base, "call", None) for _, base in parts)
    return _verdict(kind, _settings(block, kind), _settings(bank, bank_class), code)


def _settings(layer: Any, kind: type) -> tuple[tuple[str, object], ...]:
    """Returns the options that `call` reads, for the tiny block, except ints, which are sizes."""
    names = (name for name in sorted(overrides.relied_on(kind, "call")) if name[0] != "_")
    return tuple((n, x) for n in names if isinstance(x := vars(layer).get(n), bool | float | str))


@functools.cache
def _verdict(kind: type, settings: Nested, bank_settings: Nested, code: object) -> str | None:
    """Runs the trial in a new thread, outside all open scopes. `code` only keys the cache."""
    with compat.names_and_seeds_restored(), ThreadPoolExecutor(1) as thread:
        try:
            dense, sparse = thread.submit(_run_both, kind, settings, bank_settings).result()
        except Exception as error:  # noqa: BLE001  A changed class may raise anything.
            return f"its trial in this version of KerasHub failed with {type(error).__name__}"
    errors = np.abs(dense - sparse).max(-1) / np.abs(dense).max(-1)
    return None if errors.max() < 3e-5 else "it computes something else in this version of KerasHub"


def _run_both(kind: Any, settings: Nested, bank_settings: Nested) -> list[np.ndarray]:
    entry, random = registry.find(object.__new__(kind))[1], np.random.default_rng(0)
    x = random.normal(size=(1, len(_TOKEN_SCALES), _WIDTH)) * np.reshape(_TOKEN_SCALES, (-1, 1))
    with keras.StatelessScope(initialize_variables=False):
        block = kind(hidden_dim=_WIDTH, num_experts=_EXPERTS, dtype="float32", **entry.example)
        block.build(x.shape)
    vars(block).update(settings)
    vars(getattr(block, entry.bank)).update(bank_settings)
    values = [(v, random.normal(0, 0.4, v.shape).astype(v.dtype)) for v in block.variables]

    def run(experts: object) -> Nested:
        with keras.StatelessScope(values, initialize_variables=False), tracing(experts=experts):
            return keras.tree.flatten(block(keras.ops.array(x, "float32")))[0]

    results = backend().autodiff.evaluate(lambda: [run(None), run((block, entry))])
    return list(map(np.asarray, results))
