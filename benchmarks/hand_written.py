"""A language model's train step in plain JAX, as one would write it by hand for GPUs: our peer.

Weights are gathered in bfloat16 one layer at a time, and attention and experts call cuDNN and
tokamax directly. With `remat`, the layers are stacked, scanned and rematerialized. A batch of one
row is split by tokens, and by heads inside attention.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from keras_dist.backends.jax.flops import priced
from keras_dist.backends.jax.kernels.attention.masks import Band

AXIS = "fsdp"


class Model(NamedTuple):
    depth: int
    width: int
    heads: int
    feed_forward: int
    vocabulary: int = 32000
    key_heads: int | None = None
    head_size: int | None = None
    is_gemma: bool = False
    """With soft caps, a window in every other layer, norms after each part, and a tied head."""
    experts: int = 0
    top_k: int = 0
    remat: bool = True
    loss_tokens: int | None = 2048
    """For each tile of the loss. None takes all at once, which is faster."""

    @property
    def size(self):
        return self.head_size or self.width // self.heads


def with_price(kernel, flops, backward_cost, name=""):
    """Tells the timeline a kernel's FLOPs, as keras-dist does for its own calls."""

    def forward(*operands):
        with priced(flops, name):
            return jax.vjp(kernel, *operands)

    def backward(pull_back, upstream):
        with priced(backward_cost * flops, name):
            return pull_back(upstream)

    call = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    call.defvjp(forward, backward)
    return call


def gathered(shard):
    return jax.lax.all_gather(shard.astype(jnp.bfloat16), AXIS, axis=0, tiled=True)


def normed(x, scale):
    x = x.astype(jnp.float32)
    x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return (x * gathered(scale)).astype(jnp.bfloat16)


def rotated(x, offset):
    half = x.shape[-1] // 2
    angles = (offset + jnp.arange(x.shape[1]))[:, None, None] * 1e4 ** (-jnp.arange(half) / half)
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    turned = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return turned.astype(x.dtype)


def attention(model, query, key, value, window):
    kernel = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    if model.is_gemma:
        import tokamax

        options = {"logits_soft_cap": 50.0, "local_window_size": window and (window - 1, 0)}
        kernel = functools.partial(
            tokamax.dot_product_attention, implementation="mosaic", **options
        )
    length = query.shape[1]
    flops = 4 * query.size * length * Band(window and window - 1, 0).share(length, length, 128)
    return with_price(functools.partial(kernel, is_causal=True), flops, 2.5)(query, key, value)


def mixture(model, x, weights):
    """Each device has some experts, and drops what exceeds 1.25 times its mean load."""
    import tokamax

    flat, own = x.reshape(-1, model.width), len(weights["gate"])
    gates, choices = jax.lax.top_k(jax.nn.softmax(flat @ gathered(weights["router"])), model.top_k)
    rows, gates, choices = jax.lax.all_gather((flat, gates, choices), AXIS, tiled=True)
    choices = (choices.ravel() - own * jax.lax.axis_index(AXIS)) % model.experts
    load = len(choices) * own // model.experts
    pairs, sizes = (
        jnp.argsort(choices)[: load * 5 // 4],
        jnp.bincount(choices, length=model.experts)[:own],
    )

    def project(y, name):
        kernel = functools.partial(tokamax.ragged_dot, implementation="mosaic")
        flops = 2 * load * weights[name][0].size
        return with_price(kernel, flops, 2, name)(y, weights[name].astype(y.dtype), sizes)

    y = rows[pairs // model.top_k]
    y = project(jax.nn.silu(project(y, "gate")) * project(y, "up"), "down")
    y = jnp.where((choices[pairs] < own)[:, None], y * gates.ravel()[pairs][:, None], 0)
    total = jax.ops.segment_sum(y.astype(jnp.float32), pairs // model.top_k, len(rows))
    return jax.lax.psum_scatter(total.astype(x.dtype), AXIS, tiled=True).reshape(x.shape)


def layer(model, by_tokens, window, x, weights):
    def project(x, name):
        return x @ gathered(weights[name])

    def after(y, name):
        return normed(y, weights[name]) if model.is_gemma else y

    def exchanged(x, split, joined):
        return jax.lax.all_to_all(x, AXIS, split, joined, tiled=True) if by_tokens else x

    y = normed(x, weights["norm1"])
    q, k, v = (project(y, name).reshape(*x.shape[:2], -1, model.size) for name in "qkv")
    offset = jax.lax.axis_index(AXIS) * x.shape[1] if by_tokens else 0
    q, k, v = (exchanged(each, 2, 1) for each in (rotated(q, offset), rotated(k, offset), v))
    attended = exchanged(attention(model, q, k, v, window), 1, 2)
    x += after(project(attended.reshape(*x.shape[:2], -1), "o"), "norm3")
    y = normed(x, weights["norm2"])
    if model.experts:
        return x + mixture(model, y, weights)
    activation = jax.nn.gelu if model.is_gemma else jax.nn.silu
    return x + after(project(activation(project(y, "gate")) * project(y, "up"), "down"), "norm4")


def loss_of(model, by_tokens, weights, tokens, labels):
    def blocks(x, group):
        for window, own in zip(
            (4096, None) if model.is_gemma else (None,) * len(group), group, strict=True
        ):
            block = functools.partial(layer, model, by_tokens, window)
            x = (jax.checkpoint(block) if model.remat else block)(x, own)
        return x, None

    table = gathered(weights["embedding"])
    x, _ = (functools.partial(jax.lax.scan, blocks) if model.remat else blocks)(
        table[tokens], weights["layers"]
    )
    x, head = normed(x, weights["norm"]), table.T if model.is_gemma else gathered(weights["head"])

    def total(part):
        logits = (part[0] @ head).astype(jnp.float32)
        logits = 30 * jnp.tanh(logits / 30) if model.is_gemma else logits
        picked = jnp.where(jnp.arange(model.vocabulary) == part[1][:, None], logits, 0).sum(-1)
        return (jax.nn.logsumexp(logits, -1) - picked).sum()

    if model.loss_tokens is None:
        sums = total((x.reshape(-1, model.width), labels.ravel()))
    else:
        tiles = x.reshape(-1, model.loss_tokens, model.width), labels.reshape(-1, model.loss_tokens)
        sums = jax.lax.map(jax.checkpoint(total), tiles)
    return jax.lax.pmean(sums.sum() / labels.size, AXIS)


def adamw(weight, gradient, first, second, step):
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
    rate = 1e-3 * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return weight * (1 - 4e-6) - rate * first / (jnp.sqrt(second) + 1e-7), first, second


def layer_shapes(model):
    width, experts = model.width, (model.experts,) * bool(model.experts)
    keys, inner = (width, (model.key_heads or model.heads) * model.size), model.heads * model.size
    shapes = {"q": (width, inner), "k": keys, "v": keys, "o": (inner, width)}
    shapes |= dict.fromkeys(("gate", "up"), (*experts, width, model.feed_forward))
    shapes |= {"down": (*experts, model.feed_forward, width)}
    shapes |= {"router": (width, model.experts)} if experts else {}
    return shapes | {f"norm{n + 1}": (width,) for n in range(4 if model.is_gemma else 2)}


def trace(model, devices, shape, compiler_options):
    """`shape` is the batch's. Every weight is sharded on its first dimension, within a layer."""
    mesh, by_tokens = Mesh(np.array(devices), (AXIS,)), shape[0] == 1

    def described(*sizes, stack=(), dtype=jnp.float32):
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * len(stack), AXIS))
        return jax.ShapeDtypeStruct((*stack, *sizes), dtype, sharding=sharding)

    period = 1 + model.is_gemma if model.remat else model.depth
    stack = (model.depth // period,) * model.remat
    own = {name: described(*sizes, stack=stack) for name, sizes in layer_shapes(model).items()}
    weights = {"embedding": described(model.vocabulary, model.width), "layers": [own] * period}
    weights |= {"norm": described(model.width)}
    weights |= {} if model.is_gemma else {"head": described(model.width, model.vocabulary)}
    batch = described(*shape[by_tokens:], stack=shape[:by_tokens], dtype=jnp.int32)
    specs, rows = jax.tree.map(lambda x: x.sharding.spec, (weights, batch))
    options = {"mesh": mesh, "in_specs": (specs, rows, rows), "out_specs": PartitionSpec()}
    loss = jax.shard_map(functools.partial(loss_of, model, by_tokens), **options, check_vma=False)

    def train_step(state, step, tokens, labels):
        value, gradients = jax.value_and_grad(loss)(state[0], tokens, labels)
        new = jax.tree.map(functools.partial(adamw, step=step), state[0], gradients, *state[1:])
        return value, jax.tree.transpose(jax.tree.structure(weights), None, new)

    jitted = jax.jit(train_step, donate_argnums=0, compiler_options=compiler_options)
    return jitted.trace((weights,) * 3, 1.0, batch, batch)
