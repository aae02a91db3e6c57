"""Sharding any model without rules."""

import math
from collections.abc import Callable
from typing import Any

import keras

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.distributions import tensor_roles
from keras_dist.distributions.base import REPLICATED, BaseDistribution, batch_axes, named_axes
from keras_dist.cluster.topology import slices_along
from keras_dist.sharding.device_mesh import DeviceMesh, as_mesh
from keras_dist.sharding.hybrid_mesh import HybridMesh, warn_of_tensor_axis_across_slices
from keras_dist.model.inventory import lone_subject
from keras_dist.model.policy import Subject
from keras_dist.model.records import Choice
from keras_dist.sharding.tensor_layout import constrain
from keras_dist.core.derived_specs import spread
from keras_dist.core.export import export
from keras_dist.core.errors import report
from keras_dist.core.spec import Axes, OpenSpec, Spec, replace, used_axes, whole


def owns_a_matrix(layer: Any) -> bool:
    """The default `auto_wrap_policy`: a sharded weight could draw these outputs off the batch."""
    return any(len(variable.shape) > 1 for variable in compat.own_variables(layer))


@export
class FullyShardedDataParallel(BaseDistribution):
    """Shards every matrix, and its gradient and slots, over the axes that split the batch.

    A weight is gathered only where it is used.

    Args:
        device_mesh: The mesh.
        batch_dim_name: The axis, or tuple of axes, that splits both the weights and the batch.
        extra_data_axis: An axis that splits only the batch, for several slices. It is the major
            one: the batch goes over `(extra_data_axis, batch_dim_name)`.
        tensor_axis: An axis for tensor parallelism, over heads, feed-forward width, vocabulary,
            experts and channels.
        layout_map: Rules that override single variables and outputs.
        shard_output: `shard_output(output, mesh) -> output` replaces holding the selected layers'
            outputs to the batch layout.
        auto_wrap_policy: `auto_wrap_policy(layer) -> bool` selects those layers. By default they
            are the layers that own a weight of rank 2 or more.
        auto_shard_dataset: As in Keras.
        strict: Whether a `LayoutWarning` is a `ValueError` instead.

    ```python
    mesh = keras_dist.HybridMesh.from_parallelism(ici_tensor_parallelism=2)
    distribution = keras_dist.FullyShardedDataParallel(
        mesh, batch_dim_name="fsdp", extra_data_axis="data", tensor_axis="tensor"
    )
    ```
    """

    def __init__(
        self,
        device_mesh: Any,
        *,
        batch_dim_name: str | tuple[str, ...] | None = None,
        extra_data_axis: str | None = None,
        tensor_axis: str | None = None,
        layout_map: Any = None,
        shard_output: Callable[[Any, DeviceMesh], Any] | None = None,
        auto_wrap_policy: Callable[[Any], bool] | None = None,
        auto_shard_dataset: bool = True,
        strict: bool = False,
    ):
        mesh = as_mesh(device_mesh)
        roles = {
            "batch_dim_name": batch_axes(mesh, batch_dim_name),
            "extra_data_axis": named_axes(mesh, extra_data_axis, "extra_data_axis"),
            "tensor_axis": named_axes(mesh, tensor_axis, "tensor_axis"),
        }
        _check_one_role_each(roles)
        for name, given in (("shard_output", shard_output), ("auto_wrap_policy", auto_wrap_policy)):
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be a function, but is {given!r}.")
        self.extra_data_axis, self.tensor_axis = extra_data_axis, tensor_axis
        self.shard_output = shard_output
        self.auto_wrap_policy = auto_wrap_policy or owns_a_matrix
        self._fsdp_axes = roles["batch_dim_name"]
        (self._tensor_axes,) = mesh.grid.without_unit_axes((roles["tensor_axis"],))
        super().__init__(
            mesh,
            batch_dim_name,
            data_axes=roles["extra_data_axis"] + self._fsdp_axes,
            layout_map=layout_map,
            auto_shard_dataset=auto_shard_dataset,
            strict=strict,
        )
        in_rules = [name for spec in self.rules.values() for name in used_axes(spec)]
        self.warn_of_idle_axes((*used_axes(tuple(roles.values())), *in_rules))
        if self.grid.count(self._fsdp_axes) == 1 < len(self.grid.devices):
            report(
                f"FSDP's axes {self._fsdp_axes} have size 1 on the mesh {self.grid}, so FSDP "
                "shards no weight. Make them larger or, to shard across slices too, give "
                "batch_dim_name several axes, as in ('data', 'fsdp').",
                strict=self.strict and not self._tensor_axes,
            )
        for name in self._tensor_axes:
            said_by_mesh = isinstance(mesh, HybridMesh) and name == "tensor" and not strict
            if slices_along(self.grid, (name,)) > 1 and not said_by_mesh:
                warn_of_tensor_axis_across_slices(name, strict=strict)

    def weight_choice(self, subject: Subject, inherited: Choice | None) -> Choice:
        shape = subject.shape
        if len(shape) < 2:
            return inherited or Choice(whole(len(shape)), REPLICATED)
        spec, reason = whole(len(shape)), "FSDP"
        if inherited:
            spec, reason = inherited.spec, inherited.reason
        elif self._tensor_axes:
            role = tensor_roles.role_of(subject)
            count = self.grid.count(self._tensor_axes)
            dim = next((dim for dim in role.dims if shape[dim] % count == 0), None)
            if dim is not None:
                spec, reason = replace(spec, dim, self._tensor_axes), f"FSDP + {role.name}"
        # With no dimension of its own, the tensor axis still takes its share of the memory.
        spec = spread(self.grid, shape, spec, self._fsdp_axes)
        return self.spread_choice(subject, spec, self._fsdp_axes + self._tensor_axes, reason)

    def gradient_spec(self, weight: Any) -> Spec | None:
        choice = lone_subject(weight).choice
        return choice.spec if choice and any(choice.spec) else None

    def default_outputs(self, layer: Any, path: str, inputs: Any, outputs: Any) -> Any:
        if compat.in_symbolic_scope() or not self.auto_wrap_policy(layer):
            return outputs
        if self.shard_output is not None:
            result = self.shard_output(outputs, self.device_mesh)
            if result is None:
                raise TypeError(f"shard_output must return the output, but gave None for {layer}.")
            return result
        tensors = filter(backend().is_tensor, keras.tree.flatten(inputs))
        rows = [x.shape[0] for x in tensors if len(x.shape)]

        def hold(x: Any) -> Any:
            # What has other rows than any input, such as a table of positions, is no batch.
            if not backend().is_tensor(x) or not len(x.shape) or x.shape[0] not in rows:
                return x
            return constrain(x, self.grid, self._output_spec(layer, x))

        return keras.tree.map_structure(hold, outputs)

    def _logits_spec(self, layer: Any, output: Any) -> Spec | None:
        """With fewer tokens than words, the tokens are gathered and the table stays where it is."""
        *tokens, words = output.shape
        if not isinstance(layer, keras.layers.Embedding) or not backend().is_traced(output):
            return None
        if not all(isinstance(size, int) for size in output.shape) or words != layer.input_dim:
            return None
        others = tuple(name for name in self.data_axes if name not in self._fsdp_axes)
        is_few = math.prod(tokens) < words * self.grid.count(others)
        if words == layer.output_dim or not is_few or words % self.grid.count(self._fsdp_axes):
            return None
        return (others, *whole(len(tokens) - 1), self._fsdp_axes)

    def _output_spec(self, layer: Any, output: Any) -> OpenSpec:
        spec = self.batch_spec(len(output.shape))
        if not self._tensor_axes:
            return self._logits_spec(layer, output) or spec
        weight = tensor_roles.main_weight(layer)
        if weight is None:
            # It may sit between the two projections of a pair, where features stay split.
            return (spec[0], *[None] * (len(spec) - 1))
        if isinstance(layer, keras.layers.Embedding):
            gives_logits = output.shape[-1] == layer.input_dim != layer.output_dim
            weight_dim, output_dim = 0, -1 if gives_logits else None
        else:
            role = tensor_roles.kernel_role(layer, weight)
            weight_dim, output_dim = next(iter(role.dims), 0), role.output_dim
        choice = lone_subject(weight).choice
        if output_dim is None or not choice or output_dim % len(spec) == 0:
            return spec
        # Only an axis that is major on the weight cuts it as it would cut the output.
        is_split = choice.spec[weight_dim][: len(self._tensor_axes)] == self._tensor_axes
        return replace(spec, output_dim, self._tensor_axes) if is_split else spec


def _check_one_role_each(roles: dict[str, Axes]) -> None:
    seen: dict[str, str] = {}
    for role, axes in roles.items():
        for name in axes:
            if seen.setdefault(name, role) != role:
                raise ValueError(
                    f"The axis {name!r} is both {seen[name]} and {role}. An axis can have only "
                    "one role; give the mesh another axis, or leave one of the two out."
                )
