"""A metric for how evenly tokens are routed to experts."""

import keras
from keras import ops

from keras_dist import compat
from keras_dist.core.export import export_in
from keras_dist.core.types import Function, Nested, StepKind, Transform
from keras_dist.model.policy import active_policy
from keras_dist.runtime.trace import current_trace, tracing


@export_in("metrics")
@keras.saving.register_keras_serializable("keras_dist")
class ExpertLoad(keras.metrics.Mean):
    """The ratio of the busiest expert's token count to the mean, in the most uneven layer.

    It is 1 under even routing, and `num_experts / top_k` if all tokens choose alike. Each batch
    counts once, padding included. It needs one of keras-dist's distributions.

    Args:
        name: Its key in the logs.
        dtype: The dtype of its result.

    ```python
    metrics = [keras_dist.metrics.ExpertLoad()]
    ```
    """

    def __init__(self, name: str = "expert_load", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)

    def update_state(self, y_true: Nested, y_pred: Nested, sample_weight: Nested = None) -> None:
        counts = current_trace().side_results
        if counts:
            loads = [ops.max(x) / ops.maximum(ops.mean(x), 1e-9) for x in counts]
            super().update_state(ops.max(ops.stack(loads)))
        elif not compat.in_symbolic_scope():
            cause = "keras-dist has computed no layer of experts in this step"
            raise ValueError(
                f"The metric {self.name!r} has nothing to measure: "
                f"{cause if active_policy() else 'the model is under no distribution'}. Pass it to "
                "compile(), for a model with experts under one of keras-dist's distributions."
            )


def transform(model: keras.Model, kind: StepKind) -> Transform | None:
    if kind == "predict" or not any(isinstance(m, ExpertLoad) for m in compat.given_metrics(model)):
        return None

    def wrap(step: Function) -> Function:
        def run(*arguments: Nested) -> Nested:
            with tracing(side_results=[]):
                return step(*arguments)

        return run

    return wrap
