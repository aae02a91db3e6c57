"""A distribution that shards variables and activations by the user's rules."""

import keras

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.export import export
from keras_dist.distributions.base import BaseDistribution, batch_axes
from keras_dist.model.policy import FusedLossChoice, OffloadChoice, RematChoice
from keras_dist.sharding.device_mesh import as_mesh


@export
class ModelParallel(BaseDistribution, keras.distribution.ModelParallel):
    """Shards what the rules of a `LayoutMap` match, and replicates the rest.

    Args:
        device_mesh: By default, the layout map's.
        layout_map: A `keras_dist.LayoutMap` or a `keras.distribution.LayoutMap`.
        batch_dim_name: The mesh axis, or tuple of axes, that splits the batch.
        auto_shard_dataset: As in Keras.
        strict: Whether a `LayoutWarning` is a `ValueError` instead.
        remat: Which blocks the backward pass computes again, to save memory: `"auto"` for as few
            as it takes to fit, `"full"` for every repeated block, None, or `layer -> bool`.
        fused_loss: Whether large logits and their loss are computed in tiles, where that is safe.
            `"auto"` does so where it is faster, or where the memory is needed.
        microbatches: Runs each batch as this many smaller ones, with one update. That takes less
            memory, and gives the whole batch's numbers.
        offload: On JAX, "optimizer" keeps the optimizer's slots in the host's memory, and "all"
            also the inputs of rematerialized blocks.
        memory_limit: Peak bytes per device, or a size such as `"32GiB"`. By default the device's.

    ```python
    mesh = keras_dist.DeviceMesh((2, -1), ("batch", "model"))
    layout_map = keras_dist.LayoutMap(mesh)
    layout_map[".*dense.*/kernel"] = (None, "model")
    distribution = keras_dist.ModelParallel(mesh, layout_map, batch_dim_name="batch")
    ```
    """

    def __init__(
        self,
        device_mesh: keras.distribution.DeviceMesh = None,
        layout_map: keras.distribution.LayoutMap = None,
        *,
        batch_dim_name: str | tuple[str, ...] | None = None,
        auto_shard_dataset: bool = True,
        strict: bool = False,
        remat: RematChoice = "auto",
        memory_limit: int | str | None = None,
        fused_loss: FusedLossChoice = "auto",
        microbatches: int = 1,
        offload: OffloadChoice = None,
    ):
        if device_mesh is None:
            device_mesh = getattr(layout_map, "device_mesh", None)
        if device_mesh is None:
            raise ValueError("ModelParallel needs a device_mesh, or a layout_map that has one.")
        mesh = as_mesh(device_mesh)
        super().__init__(
            mesh,
            batch_dim_name,
            roles=AxisRoles(mesh.abstract_mesh, batch_axes(mesh, batch_dim_name)),
            layout_map=layout_map,
            auto_shard_dataset=auto_shard_dataset,
            strict=strict,
            remat=remat,
            memory_limit=memory_limit,
            fused_loss=fused_loss,
            microbatches=microbatches,
            offload=offload,
        )
