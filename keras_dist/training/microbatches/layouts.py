"""The layouts of the sums of microbatches' gradients."""

from typing import Any

import keras

from keras_dist.core.spec import Axes, OpenSpec, replicated, without
from keras_dist.core.types import Tensor
from keras_dist.model.policy import Policy, decided_spec
from keras_dist.model.records import layer_record
from keras_dist.runtime.trace import current_trace
from keras_dist.sharding.tensor_layout import constrain


class SumLayouts:
    def __init__(self, model: keras.Model, policy: Policy) -> None:
        self._policy = policy
        self._is_left_to_plan = policy.plans and current_trace().marks_outputs
        self.replica_axes = self._replica_axes(model)
        """The axes over which gradients are summed only once in a step."""

    def _replica_axes(self, model: keras.Model) -> Axes:
        if not self._policy.plans:
            return self._policy.roles.plain_axes(map(self.of, model.trainable_variables))
        tried, plan = current_trace().replica_axes, layer_record(model).plan
        return tried if tried is not None else plan.replica_axes if plan else ()

    def of(self, variable: keras.Variable) -> Any:
        if self._is_left_to_plan:
            return (None,) * variable.ndim
        return decided_spec(variable, self._policy) or replicated(variable.ndim)

    def of_sums(self, variable: keras.Variable) -> OpenSpec:
        """Returns the spec of the stack of the replicas' sums."""
        own = (each and without(each, self.replica_axes) for each in self.of(variable))
        return () if variable.overwrite_with_gradient else self.replica_axes, *own

    def constrain(self, x: Tensor, spec: OpenSpec) -> Tensor:
        if self._is_left_to_plan and not any(spec):
            return x
        return constrain(x, self._policy.abstract_mesh, spec)
