"""Stock Keras's train step, traced with no weights allocated and no hook of ours."""

import jax
import keras
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MEGATRON = {
    ".*token_embedding/embeddings": ("model", "batch"),
    ".*reverse_embeddings": ("batch", "model"),
    ".*(query|key|value)/kernel": ("batch", "model", None),
    ".*attention_output/kernel": ("model", None, "batch"),
    ".*feedforward_(intermediate|gate)_dense/kernel": ("batch", "model"),
    ".*feedforward_output_dense/kernel": ("model", "batch"),
}


def _axes_under(layout, shape):
    """A function from a weight to its axes."""
    if layout == "data parallel":
        return lambda weight: ()
    if layout == "hand FSDP":

        def largest(weight):
            fitting = [size if size % shape[0] == 0 else 0 for size in weight.shape]
            splits = weight.ndim > 1 and any(fitting)
            return (None,) * int(np.argmax(fitting)) + ("batch",) if splits else ()

        return largest
    names = np.array([f"tpu:{index}" for index in range(np.prod(shape))])
    mesh = keras.distribution.DeviceMesh(shape, ("batch", "model"), names)
    layout_map = keras.distribution.LayoutMap(mesh)
    if layout == "KerasHub's map":
        from keras_hub.models import LlamaBackbone

        layout_map = LlamaBackbone.get_layout_map(mesh)
    else:
        rules = MEGATRON if layout == "hand Megatron" else layout
        layout_map.update({pattern: tuple(axes) for pattern, axes in rules.items()})
    return lambda weight: getattr(layout_map[weight.path], "axes", ())


def trace(build, batch, devices, layout):
    """`devices` is a grid with the axes batch and model. `layout` is a name, or rules."""
    mesh, axes_of = Mesh(devices, ("batch", "model")), _axes_under(layout, devices.shape)

    def abstract(x, axes=()):
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(mesh, PartitionSpec(*axes))
        )

    optimizer = keras.optimizers.AdamW()
    with keras.StatelessScope(initialize_variables=False):
        model = build(optimizer)
        model._symbolic_build(data_batch=batch)
        weights = model.trainable_variables
        slots = {
            id(slot): axes_of(weight)
            for group in (optimizer._momentums, optimizer._velocities)
            for slot, weight in zip(group, weights, strict=True)
        }
        state = (
            [abstract(weight, axes_of(weight)) for weight in weights],
            [abstract(variable) for variable in model.non_trainable_variables],
            [abstract(variable, slots.get(id(variable), ())) for variable in optimizer.variables],
            [abstract(variable) for variable in model.metrics_variables],
        )
        shardings = jax.tree.map(lambda x: x.sharding, state)
        step = jax.jit(model.train_step, donate_argnums=0, out_shardings=(None, shardings))
        rows = () if len(batch[1]) % len(devices) else ("batch",)
        return step.trace(state, jax.tree.map(lambda x: abstract(x, rows), batch))
