"""Cross-entropy over many classes, without a one-hot tensor as large as the logits."""

import inspect

import jax
import jax.numpy as jnp

from keras_dist.backends.scopes import active_roles
from keras_dist.core.types import Function, Nested, Tensor

MANY_CLASSES = 4096


def sparse_crossentropy(original: Function, /, *args: object, **kwargs: object) -> Tensor:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    target, logits = given["target"], given["output"]
    if (
        active_roles() is None
        or not given.get("from_logits")
        or not isinstance(logits, jax.core.Tracer)
        or given.get("axis", -1) not in (-1, logits.ndim - 1)
        or getattr(target, "shape", None) != logits.shape[:-1]
        or not isinstance(logits.shape[-1], int)
        or logits.shape[-1] < MANY_CLASSES
    ):
        return original(*args, **kwargs)
    return _crossentropy(logits, jnp.asarray(target, "int32"))


def _classes(logits: Tensor) -> Tensor:
    return jax.lax.broadcasted_iota("int32", logits.shape, logits.ndim - 1)


def _loss_terms(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's loss, its log-probabilities, and whether its target is valid."""
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    log_total = jnp.log(jnp.exp(shifted).sum(-1))
    picked = jnp.where(_classes(logits) == target[..., None], shifted, 0).sum(-1)
    is_class = (target >= 0) & (target < logits.shape[-1])
    return jnp.where(is_class, log_total - picked, 0), shifted - log_total[..., None], is_class


@jax.custom_jvp
def _crossentropy(logits: Tensor, target: Tensor) -> Tensor:
    return _loss_terms(logits, target)[0]


@_crossentropy.defjvp
def _crossentropy_jvp(primals: Nested, tangents: Nested) -> Tensor:
    logits, target = primals
    loss, log_probabilities, is_class = _loss_terms(logits, target)
    # Written unlike the comparison in `_loss_terms`, or XLA would store that for reuse.
    one_hot = _classes(logits) - target[..., None] == 0
    slopes = jnp.exp(log_probabilities) - one_hot.astype(logits.dtype)
    return loss, jnp.where(is_class, (slopes * tangents[0]).sum(-1), 0)
