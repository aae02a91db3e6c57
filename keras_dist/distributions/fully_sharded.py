"""FSDP, which shards any model without layout rules."""

import math
from collections.abc import Callable

import keras

from keras_dist import compat
from keras_dist.adapters import embeddings
from keras_dist.backends import backend
from keras_dist.cluster.topology import slices_along
from keras_dist.core.axis_roles import AxisRoles
from keras_dist.core.derived_specs import spread
from keras_dist.core.export import export
from keras_dist.core.padding import LITTLE_PADDING, padding_share
from keras_dist.core.spec import Axes, OpenSpec, Spec, replace, replicated, used_axes
from keras_dist.core.types import Nested, Shape, Tensor
from keras_dist.distributions import tensor_parallel
from keras_dist.distributions.base import BaseDistribution, role_axes
from keras_dist.model.inventory import info_of
from keras_dist.model.policy import FusedLossChoice, OffloadChoice, RematChoice, VariableInfo
from keras_dist.model.records import LayoutDecision
from keras_dist.model.sizes import padded_axes
from keras_dist.runtime.reporting import report
from keras_dist.runtime.trace import current_trace
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh
from keras_dist.sharding.hybrid_mesh import HybridMesh, warn_of_tensor_axis_across_slices
from keras_dist.sharding.tensor_layout import constrain


def owns_a_matrix(layer: keras.Layer) -> bool:
    """Whether a layer has a weight of rank 2 or more. It is the default `auto_wrap_policy`.

    The compiler could otherwise shard such a layer's output like its weight, and not by batch.
    """
    return any(len(variable.shape) > 1 for variable in compat.own_variables(layer))


@export
class FullyShardedDataParallel(BaseDistribution):
    """Shards every matrix, and its gradient and slots, over the axes that split the batch.

    A weight is all-gathered only where it is used.

    Args:
        device_mesh: The mesh.
        batch_dim_name: The axis, or tuple of axes, that splits both the weights and the batch.
        extra_data_axis: An axis that splits only the batch, for several slices. It is the major
            one: the batch goes over `(extra_data_axis, batch_dim_name)`.
        tensor_axis: An axis for tensor parallelism, over heads, feed-forward width, vocabulary,
            experts and channels.
        context_axis: An axis that splits the sequence, which is the second dimension of a batch's
            tensors. Weights are stored sharded over it too.
        expert_axis: An axis that splits the experts, so that tokens travel and experts stay.
            Outside layers of experts it is one more axis of FSDP, and it splits the batch too.
        pipeline_axis: On JAX, an axis that splits the repeated blocks into stages, through which
            the `microbatches` pass. Outside those blocks it is one more axis of FSDP.
        layout_map: Rules that override single variables and outputs.
        shard_output: `shard_output(output, mesh) -> output` lays out the selected layers' outputs.
            By default they are constrained to the batch's layout.
        auto_wrap_policy: `auto_wrap_policy(layer) -> bool` selects those layers. By default they
            are the layers that own a weight of rank 2 or more.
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
    mesh = keras_dist.HybridMesh.from_parallelism(ici_tensor_parallelism=2)
    distribution = keras_dist.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", extra_data_axis="data", tensor_axis="tensor"
    )
    ```
    """

    pipeline_axis: str | None = None

    def __init__(
        self,
        device_mesh: keras.distribution.DeviceMesh,
        *,
        batch_dim_name: str | tuple[str, ...] | None = None,
        extra_data_axis: str | None = None,
        tensor_axis: str | None = None,
        context_axis: str | None = None,
        expert_axis: str | None = None,
        pipeline_axis: str | None = None,
        layout_map: keras.distribution.LayoutMap = None,
        shard_output: Callable[[Nested, DeviceMesh], Nested] | None = None,
        auto_wrap_policy: Callable[[keras.Layer], bool] | None = None,
        auto_shard_dataset: bool = True,
        strict: bool = False,
        remat: RematChoice = "auto",
        memory_limit: int | str | None = None,
        fused_loss: FusedLossChoice = "auto",
        microbatches: int = 1,
        offload: OffloadChoice = None,
    ):
        mesh = as_mesh(device_mesh)
        named = role_axes(
            mesh,
            batch_dim_name,
            extra_data_axis=extra_data_axis,
            tensor_axis=tensor_axis,
            context_axis=context_axis,
            expert_axis=expert_axis,
            pipeline_axis=pipeline_axis,
        )
        if pipeline_axis is not None and backend().pipelines is None:
            raise ValueError(
                f"pipeline_axis={pipeline_axis!r} needs JAX, and TensorFlow cannot do it. Use "
                "KERAS_BACKEND=jax, or give that axis to batch_dim_name or extra_data_axis."
            )
        if len(named[-1]) > 1:
            raise ValueError(f"pipeline_axis must name one axis, but is {pipeline_axis!r}.")
        for name, given in (("shard_output", shard_output), ("auto_wrap_policy", auto_wrap_policy)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be a function, but is {given!r}.")
        self.extra_data_axis, self.tensor_axis = extra_data_axis, tensor_axis
        self.context_axis, self.expert_axis = context_axis, expert_axis
        self.pipeline_axis = pipeline_axis
        self.shard_output, self.auto_wrap_policy = shard_output, auto_wrap_policy
        weights, data = named[:2]
        features, sequence, experts, stages = mesh.abstract_mesh.without_unit_axes(named[2:])
        weights += experts
        batch, stored = data + weights + stages, weights + sequence + stages
        super().__init__(
            mesh,
            batch_dim_name,
            roles=AxisRoles(mesh.abstract_mesh, batch, stored, features, sequence, experts, stages),
            layout_map=layout_map,
            auto_shard_dataset=auto_shard_dataset,
            strict=strict,
            remat=remat,
            memory_limit=memory_limit,
            fused_loss=fused_loss,
            microbatches=microbatches,
            offload=offload,
        )
        in_rules = [name for spec in self.rules.values() for name in used_axes(spec)]
        self.warn_of_idle_axes((*used_axes(named), *in_rules))
        shards_nothing = self.abstract_mesh.count(self.roles.weights + self.roles.features) == 1
        if shards_nothing and len(self.abstract_mesh.devices) > 1:
            report(
                f"FSDP's axes {self.roles.weights} have size 1 on the mesh {self.abstract_mesh}, "
                "so FSDP shards no weight. Make them larger or, to shard across slices too, "
                "give batch_dim_name several axes, as in ('data', 'fsdp').",
                strict=self.strict,
            )
        for name in self.roles.features:
            said_by_mesh = isinstance(mesh, HybridMesh) and name == "tensor" and not strict
            if slices_along(self.abstract_mesh, (name,)) > 1 and not said_by_mesh:
                warn_of_tensor_axis_across_slices(name, strict=strict)

    @property
    def roles(self) -> AxisRoles:
        roles: AxisRoles = vars(self)["roles"]
        return roles.in_stage() if roles.stages and current_trace().is_in_stage else roles

    @roles.setter
    def roles(self, roles: AxisRoles) -> None:
        self.__dict__["roles"] = roles

    def weight_decision(
        self, info: VariableInfo, inherited: LayoutDecision | None
    ) -> LayoutDecision:
        shape = info.shape
        if len(shape) < 2:
            return super().weight_decision(info, inherited)
        spec, reason = replicated(len(shape)), "FSDP"
        if inherited:
            spec, reason = inherited.spec, inherited.reason
        elif by_experts := self.split_by_experts(info):
            spec, reason = by_experts, "experts"
        elif self.roles.features:
            role = tensor_parallel.role_of(info)
            if split := self._with_little_padding(shape, role.dims, self.roles.features):
                spec, reason = split, f"FSDP + {role.name}"
        elif embeddings.is_large_table(info):  # Sharded by rows, only looked-up rows move.
            spec = self._with_little_padding(shape, (0,), self.roles.weights) or spec
        # A tensor axis that got no dimension above still shards the storage, to save memory.
        spec = spread(self.abstract_mesh, shape, spec, self.roles.weights)
        return self.spread_decision(info, spec, self.roles.weights + self.roles.features, reason)

    def _with_little_padding(self, shape: Shape, dims: tuple[int, ...], axes: Axes) -> Spec | None:
        """Shards the first of `dims` that `axes` divide, or else nearly divide. None if none do."""
        mesh = self.abstract_mesh
        options = (replace(replicated(len(shape)), dim, axes) for dim in dims)
        cheap = [spec for spec in options if padding_share(mesh, shape, spec) < LITTLE_PADDING]
        if mesh.count(axes) == 1 or not cheap:
            return None
        return min(cheap, key=lambda spec: mesh.pads(shape, spec))

    def gradient_spec(self, weight: keras.Variable) -> Spec | None:
        decision = info_of(weight).decision
        return decision.spec if decision and any(decision.spec) else None

    def default_outputs(
        self, layer: keras.Layer, path: str, inputs: Nested, outputs: Nested
    ) -> Nested:
        if compat.in_symbolic_scope() or not (self.auto_wrap_policy or owns_a_matrix)(layer):
            return outputs
        if self.shard_output is not None:
            result = self.shard_output(outputs, self.device_mesh)
            if result is None:
                raise TypeError(f"shard_output must return the output, but gave None for {layer}.")
            return result
        tensors = filter(backend().arrays.is_tensor, keras.tree.flatten(inputs))
        rows = [x.shape[0] for x in tensors if len(x.shape)]

        def hold(x: Tensor) -> Tensor:
            # An output whose first size matches no input's, such as positions, is not a batch.
            if not backend().arrays.is_tensor(x) or not len(x.shape) or x.shape[0] not in rows:
                return x
            return constrain(x, self.abstract_mesh, self._output_spec(layer, x))

        return keras.tree.map_structure(hold, outputs)

    def _logits_spec(self, layer: keras.Layer, output: Tensor) -> Spec | None:
        """Returns a vocabulary-sharded layout for tied logits, if tokens are fewer than words.

        It is then cheaper to all-gather the tokens than the embedding table.
        """
        *tokens, words = output.shape
        is_table = isinstance(layer, keras.layers.Embedding)
        if self.roles.sequence or not is_table or not backend().arrays.is_traced(output):
            return None
        if not all(isinstance(size, int) for size in output.shape) or words != layer.input_dim:
            return None
        others = tuple(name for name in self.roles.batch if name not in self.roles.weights)
        is_few = math.prod(tokens) < words * self.abstract_mesh.count(others)
        divides = words % self.abstract_mesh.count(self.roles.weights) == 0
        if words == layer.output_dim or not is_few or not (divides or padded_axes(layer, words)):
            return None
        return (others, *replicated(len(tokens) - 1), self.roles.weights)

    def _output_spec(self, layer: keras.Layer, output: Tensor) -> OpenSpec:
        spec = self.roles.activation_spec(tuple(output.shape))
        if not self.roles.features:
            return self._logits_spec(layer, output) or spec
        weight = tensor_parallel.main_weight(layer)
        if weight is None:
            # It may sit between the two projections of a pair, where features stay split.
            return (spec[0], *(axes or None for axes in spec[1:]))
        if isinstance(layer, keras.layers.Embedding):
            gives_logits = output.shape[-1] == layer.input_dim != layer.output_dim
            weight_dim, output_dim = 0, -1 if gives_logits else None
        else:
            role = tensor_parallel.kernel_role(layer, weight)
            weight_dim, output_dim = next(iter(role.dims), 0), role.output_dim
        decision = info_of(weight).decision
        if output_dim is None or not decision or output_dim % len(spec) == 0:
            return spec
        # The weight's shards line up with the output's only if the tensor axis is major on it.
        is_split = decision.spec[weight_dim][: len(self.roles.features)] == self.roles.features
        return replace(spec, output_dim, self.roles.features) if is_split else spec
