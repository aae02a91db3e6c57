"""Compares collectives with NumPy, and sharded train steps with the same step on one device."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

import keras_dist as kd
from keras_dist.adapters.attention import paths_in
from keras_dist.backends.scopes import using
from keras_dist.core.types import Device, Function
from keras_dist.model.records import layer_record
from keras_dist.tools.check.language_model import Decoder

Comparison: TypeAlias = Callable[[], tuple[str | None, str]]
"""A check, which returns its fault or None, and a note on the code path that it took."""

_TOLERANCES = {"float32": 0.01, "mixed_bfloat16": 0.1}
"""The allowed relative error of an update. GPUs and TPUs round float32 matmul operands too."""


def collectives(devices: Sequence[Device]) -> Iterator[tuple[str, Comparison]]:
    count, library = len(devices), kd.collectives
    mesh = kd.DeviceMesh((count,), ("all",), devices)
    shards = np.random.default_rng(0).integers(100, size=(count, count, 256 * count)).astype("f")
    ring = [(n, (n + 1) % count) for n in range(count)]
    exchanged = np.concatenate([np.stack(np.split(shard, count)) for shard in shards], 2)
    cases: dict[str, tuple[Function, np.ndarray]] = {
        "all-reduce": (library.all_reduce, np.stack([shards.sum(0)] * count)),
        "all-gather": (library.all_gather, np.stack([np.concatenate(shards)] * count)),
        "reduce-scatter": (library.reduce_scatter, shards.sum(0)),
        "all-to-all": (lambda x, axis: library.all_to_all(x, axis, 0, 1), exchanged),
        "permute": (lambda x, axis: library.permute(x, axis, ring), np.roll(shards, 1, 0)),
    }

    def compare(collective: Function, expected: np.ndarray) -> tuple[str | None, str]:
        with kd.DataParallel(mesh).scope():
            local = kd.enable_manual_sharding(np.concatenate(shards), ("all", None))
            result = collective(local, "all")
            whole = kd.disable_manual_sharding(result, ("all", None), (None, None))
            found = keras.ops.convert_to_numpy(whole)
        wrong = np.mean(found.ravel() != expected.ravel())
        return f"{wrong:.0%} of its values are wrong" if wrong else None, ""

    for name, case in cases.items():
        yield name, functools.partial(compare, *case)


def train_steps(
    devices: Sequence[Device], dtype: str, has_kernels: bool
) -> Iterator[tuple[str, Comparison]]:
    """Yields named checks of train steps, long enough for attention's kernel or tiled loop.

    That takes 1,024 tokens. The loop treats all masks alike, so one step covers documents and
    dropout.
    """
    small = Decoder(1, 128 if has_kernels else 32, 2, vocabulary=256, tokens=1024, dtype=dtype)
    packed, dropped = small._replace(is_packed=True), small._replace(dropout=0.2)
    masked = {"packed documents": packed, "dropout": dropped}
    if not has_kernels:
        masked = {"packed documents and dropout": dropped._replace(is_packed=True)}
    cases: dict[str, tuple[Decoder, str, dict[str, Any]]] = {
        "padded rows, the fused loss and rematerialization": (
            small._replace(depth=1 + has_kernels, vocabulary=4096, heads=4),
            "tensor",
            {"fused_loss": True, "remat": "full"},
        ),
        **{name: (sizes, "context", {}) for name, sizes in masked.items()},
        "experts": (small._replace(heads=0, experts=8, tokens=256), "expert", {}),
    }
    size = math.gcd(len(devices), 2)
    for name, (sizes, axis, options) in cases.items():
        mesh = kd.DeviceMesh((-1, size), ("fsdp", axis), devices)
        options |= {"batch_dim_name": "fsdp", f"{axis}_axis": axis}
        where = f", under a{'n' * (axis == 'expert')} {axis} axis" * (size > 1)
        yield f"a step with {name}{where}", functools.partial(_compare_steps, sizes, mesh, options)


def _compare_steps(sizes: Decoder, mesh: Any, options: dict[str, Any]) -> tuple[str | None, str]:
    batch = sizes.batch(max(mesh.shape[0], 2), is_padded=True)

    def updated(distribution: Any) -> tuple[keras.Model, list[np.ndarray]]:
        keras.utils.set_random_seed(0)
        with using(distribution):
            # Random initializers would take as long to compile as the step.
            model = sizes._replace(initializer="zeros").build(keras.optimizers.SGD(1.0))
            random, weights = np.random.default_rng(0), model.trainable_weights
            before = [_drawn(random, weight.shape) for weight in weights]
            for weight, value in zip(weights, before, strict=True):
                weight.assign(value)
            model.train_on_batch(*batch)
        return model, [x.numpy() - old for x, old in zip(weights, before, strict=True)]

    # Keras's own call of cuDNN has far too large gradients where a query sees no key.
    keras.config.disable_flash_attention()
    try:
        _, expected = updated(None)
    finally:
        keras.config.enable_flash_attention()
    model, found = updated(kd.FullyShardedDataParallel(mesh, **options))
    for weight, own, right in zip(model.trainable_weights, found, expected, strict=True):
        error = np.linalg.norm(own - right) / np.linalg.norm(right)
        if not error <= _TOLERANCES[sizes.dtype]:
            return f"the update of {weight.path!r} is off by {error:.1%}", ""
    loss = layer_record(model).loss_paths.get("train", "")
    if options.get("fused_loss") and not loss.startswith("fused"):
        return f"the loss is {loss}", ""
    return None, "; ".join(dict.fromkeys(paths_in(model).values()))


def _drawn(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Returns random weights: near 1 for a norm's scale, and near 0 for a kernel."""
    return (random.normal(size=shape) / 16 + (len(shape) == 1)).astype("float32")
