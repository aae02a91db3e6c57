"""A sparse feed-forward layer for users' own models."""

import numbers
from typing import Any

import keras
from keras import ops

from keras_dist.adapters.experts.mixing import mix_variables
from keras_dist.core.counts import parse_count
from keras_dist.core.export import export_in
from keras_dist.core.types import Function, Shape, Tensor
from keras_dist.ops.experts.formulas import Gated, Plain


@export_in("layers")
@keras.saving.register_keras_serializable("keras_dist")
class MixtureOfExperts(keras.layers.Layer):
    """A feed-forward layer that routes each token to `top_k` of its experts.

    The router's softmax is scaled to sum to 1 over the chosen experts. With `top_k=1` it is left
    as it is, or the router would get no gradient. No token is dropped. The output has the input's
    shape, and its mask.

    Args:
        num_experts: How many experts there are.
        top_k: How many experts each token is routed to.
        intermediate_dim: An expert's inner width.
        activation: An expert's activation.
        gated: Whether the activation multiplies a second projection, as in SwiGLU.
        balance_loss: The factor of a loss, added in training, that is 1 under even routing and
            grows as the load tilts. Masked tokens do not count.
        kwargs: Base layer arguments, such as `name` and `dtype`.

    ```python
    layer = keras_dist.layers.MixtureOfExperts(8, 2, 64, balance_loss=0.01)
    ```
    """

    def __init__(
        self,
        num_experts: int,
        top_k: int,
        intermediate_dim: int,
        activation: str | Function | None = "silu",
        gated: bool = True,
        balance_loss: float = 0.0,
        **kwargs: Any,
    ) -> None:
        self.num_experts = parse_count(num_experts, "num_experts")
        self.top_k = parse_count(top_k, "top_k")
        self.intermediate_dim = parse_count(intermediate_dim, "intermediate_dim")
        if top_k > num_experts:
            raise ValueError(f"top_k is {top_k}, but num_experts is only {num_experts}.")
        if not isinstance(balance_loss, numbers.Real):
            raise TypeError(f"balance_loss must be a number, but is {balance_loss!r}.")
        if not balance_loss >= 0:
            raise ValueError(f"balance_loss must be 0 or more, but is {balance_loss!r}.")
        super().__init__(**kwargs)
        self.activation: Function = keras.activations.get(activation)
        self.gated: bool = bool(gated)
        self.balance_loss: float = float(balance_loss)
        self.supports_masking = True
        # In half precision, rounding would decide between experts that are nearly tied.
        dtype = keras.backend.result_type(self.variable_dtype, "float32")
        self.router: keras.Layer = keras.layers.Dense(
            self.num_experts, use_bias=False, dtype=dtype, name="router"
        )

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 2 or input_shape[-1] is None:
            raise ValueError(
                f"{self.name!r} needs inputs of shape (batch, ..., width) with a known width, but "
                f"got {tuple(input_shape)}."
            )
        width, inner = input_shape[-1], self.intermediate_dim
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: width})
        self.router.build(input_shape)

        def kernel(name: str, *shape: int | None) -> keras.Variable:
            # Glorot uniform per expert. The scale undoes Keras's counting of experts in both fans.
            initializer = keras.initializers.VarianceScaling(self.num_experts, "fan_avg", "uniform")
            return self.add_weight((self.num_experts, *shape), initializer, name=name)

        self.gate_kernel = kernel("gate_kernel", width, inner) if self.gated else None
        self.up_kernel = kernel("up_kernel", width, inner)
        self.down_kernel = kernel("down_kernel", inner, width)

    def call(self, inputs: Tensor, mask: Tensor = None, training: bool | None = None) -> Tensor:
        inputs = ops.cast(inputs, self.compute_dtype)
        shares = ops.softmax(self.router(inputs))
        _, choices = ops.top_k(ops.stop_gradient(shares), self.top_k)
        is_chosen = ops.sum(ops.one_hot(choices, self.num_experts, dtype=ops.dtype(shares)), -2)
        routing = shares * is_chosen
        if self.top_k > 1:
            routing /= ops.sum(routing, -1, keepdims=True)
        if training and self.balance_loss:
            self.add_loss(self.balance_loss * self._imbalance(shares, is_chosen, mask))
        formula = Gated(self.activation) if self.gated else Plain(self.activation)
        kernels = [self.gate_kernel] * self.gated + [self.up_kernel, self.down_kernel]
        return mix_variables(formula, inputs, routing, self.top_k, kernels)

    def _imbalance(self, shares: Tensor, is_chosen: Tensor, mask: Tensor) -> Tensor:
        """Returns the Switch Transformer's load-balancing loss over the whole batch."""
        counts, tokens = ops.ones_like(shares[..., :1]), list(range(len(shares.shape) - 1))
        if mask is not None:
            missing = len(shares.shape) - len(mask.shape)
            counts *= ops.cast(mask[(..., *[None] * missing)], shares.dtype)
        total = ops.maximum(ops.sum(counts), 1)
        loads, means = (ops.sum(x * counts, tokens) / total for x in (is_chosen, shares))
        return ops.sum(loads * means) * self.num_experts / self.top_k

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = "num_experts", "top_k", "intermediate_dim", "gated", "balance_loss"
        own = {name: getattr(self, name) for name in names}
        activation = keras.activations.serialize(self.activation)
        return {**super().get_config(), **own, "activation": activation}
