"""Data parallelism: every device holds the whole model and a shard of the batch."""

from collections.abc import Iterable

import keras

from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.export import export
from keras_dist.core.padding import spread_padded
from keras_dist.core.spec import Spec, replicated
from keras_dist.core.types import Device
from keras_dist.distributions.base import BaseDistribution, batch_axes
from keras_dist.model.policy import FusedLossChoice, OffloadChoice, RematChoice, VariableInfo
from keras_dist.model.records import LayoutDecision
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh


@export
class DataParallel(BaseDistribution, keras.distribution.DataParallel):
    """Replicates the weights and splits each batch.

    Args:
        device_mesh: By default, one axis named `"batch"` over `devices`.
        devices: By default, all of them. Give this or `device_mesh`.
        batch_dim_name: The mesh axis, or tuple of axes, that splits the batch. It may be left out
            only on a mesh with one axis.
        shard_optimizer: Whether to shard the optimizer's slots over those axes too (ZeRO-1).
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
    keras.distribution.set_distribution(keras_dist.DataParallel())
    ```
    """

    def __init__(
        self,
        device_mesh: keras.distribution.DeviceMesh = None,
        devices: Iterable[Device] | None = None,
        *,
        batch_dim_name: str | tuple[str, ...] | None = None,
        shard_optimizer: bool = False,
        auto_shard_dataset: bool = True,
        strict: bool = False,
        remat: RematChoice = "auto",
        memory_limit: int | str | None = None,
        fused_loss: FusedLossChoice = "auto",
        microbatches: int = 1,
        offload: OffloadChoice = None,
    ):
        if device_mesh is not None and devices is not None:
            raise ValueError("Give DataParallel a device_mesh or devices, not both.")
        if device_mesh is None:
            name = batch_dim_name if isinstance(batch_dim_name, str) else "batch"
            device_mesh = DeviceMesh((-1,), (name,), devices)
        mesh = as_mesh(device_mesh)
        if batch_dim_name is None and len(mesh.axis_names) == 1:
            batch_dim_name = mesh.axis_names[0]
        axes = batch_axes(mesh, batch_dim_name)
        self.shard_optimizer = bool(shard_optimizer)
        super().__init__(
            mesh,
            batch_dim_name,
            roles=AxisRoles(mesh.abstract_mesh, axes),
            layout_map=None,
            auto_shard_dataset=auto_shard_dataset,
            strict=strict,
            remat=remat,
            memory_limit=memory_limit,
            fused_loss=fused_loss,
            microbatches=microbatches,
            offload=offload,
        )
        self.warn_of_idle_axes(axes)

    def slot_decision(self, info: VariableInfo, inherited: LayoutDecision) -> LayoutDecision:
        if not self.shard_optimizer:
            return inherited
        return self.spread_decision(info, inherited.spec, self.roles.batch, "ZeRO-1")

    def gradient_spec(self, weight: keras.Variable) -> Spec | None:
        shape = tuple(weight.shape)
        spec = spread_padded(self.abstract_mesh, shape, replicated(len(shape)), self.roles.batch)
        return spec if self.shard_optimizer else None
