"""A Llama's train step in plain JAX, as one would write it by hand to save memory: our peer.

Layers are stacked and scanned, each is rematerialized, and their weights are gathered in bfloat16
one layer at a time. Attention takes 128 queries at a time and the loss 2,048 tokens. A batch of
one row is split by tokens, and its keys and values are gathered.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS, QUERIES, TOKENS = "fsdp", 128, 2048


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


def attention(query, key, value, offset):
    rows, length, heads, size = query.shape

    @jax.checkpoint
    def some(start):
        own = jax.lax.dynamic_slice_in_dim(query, start, QUERIES, 1)
        own = own.reshape(rows, QUERIES, key.shape[2], -1, size)
        scores = jnp.einsum("btkgh,bskh->bkgts", own, key, preferred_element_type=jnp.float32)
        sees = offset + start + jnp.arange(QUERIES)[:, None] >= jnp.arange(key.shape[1])
        weights = jax.nn.softmax(jnp.where(sees, scores / size**0.5, -1e30))
        return jnp.einsum("bkgts,bskh->btkgh", weights.astype(value.dtype), value)

    parts = jax.lax.map(some, jnp.arange(0, length, QUERIES))
    return jnp.moveaxis(parts, 0, 1).reshape(rows, length, heads * size)


def layer(x, weights, head_size, by_tokens):
    def project(x, name):
        return x @ gathered(weights[name])

    y = normed(x, weights["norm1"])
    q, k, v = (project(y, name).reshape(*x.shape[:2], -1, head_size) for name in "qkv")
    offset = jax.lax.axis_index(AXIS) * x.shape[1] if by_tokens else 0
    q, k = rotated(q, offset), rotated(k, offset)
    if by_tokens:
        k, v = jax.lax.all_gather((k, v), AXIS, axis=1, tiled=True)
    x += project(attention(q, k, v, offset), "o")
    y = normed(x, weights["norm2"])
    return x + project(jax.nn.silu(project(y, "gate")) * project(y, "up"), "down"), None


def loss_of(weights, tokens, labels, **options):
    block = jax.checkpoint(functools.partial(layer, **options))
    x, _ = jax.lax.scan(block, gathered(weights["embedding"])[tokens], weights["layers"])
    x, head = normed(x, weights["norm"]), gathered(weights["head"])

    @jax.checkpoint
    def some(part):
        logits = (part[0] @ head).astype(jnp.float32)
        return (jax.nn.logsumexp(logits, -1) - logits[jnp.arange(TOKENS), part[1]]).sum()

    sums = jax.lax.map(some, (x.reshape(-1, TOKENS, x.shape[-1]), labels.reshape(-1, TOKENS)))
    return jax.lax.pmean(sums.sum() / labels.size, AXIS)


def adamw(weight, gradient, first, second, step):
    first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
    rate = 1e-3 * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return weight * (1 - 4e-6) - rate * first / (jnp.sqrt(second) + 1e-7), first, second


def lower(devices, shape, depth, width, heads, feed_forward, vocabulary=32000, key_heads=None):
    """`shape` is the batch's. Every weight is sharded on its first dimension, within a layer."""
    mesh, size, by_tokens = Mesh(np.array(devices), (AXIS,)), width // heads, shape[0] == 1

    def described(*sizes, stack=(), dtype=jnp.float32):
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * len(stack), AXIS))
        return jax.ShapeDtypeStruct((*stack, *sizes), dtype, sharding=sharding)

    keys, wide = (width, (key_heads or heads) * size), (width, feed_forward)
    own = {"q": (width, width), "k": keys, "v": keys, "o": (width, width), "gate": wide, "up": wide}
    own |= {"down": wide[::-1], "norm1": (width,), "norm2": (width,)}
    weights = {
        "embedding": described(vocabulary, width),
        "layers": {name: described(*sizes, stack=(depth,)) for name, sizes in own.items()},
        "norm": described(width),
        "head": described(width, vocabulary),
    }
    batch = described(*shape[by_tokens:], stack=shape[:by_tokens], dtype=jnp.int32)
    specs, rows = jax.tree.map(lambda x: x.sharding.spec, (weights, batch))
    options = {"mesh": mesh, "in_specs": (specs, rows, rows), "out_specs": PartitionSpec()}
    own_loss = functools.partial(loss_of, head_size=size, by_tokens=by_tokens)
    loss = jax.shard_map(own_loss, **options, check_vma=False)

    def train_step(state, step, tokens, labels):
        value, gradients = jax.value_and_grad(loss)(state[0], tokens, labels)
        new = jax.tree.map(functools.partial(adamw, step=step), state[0], gradients, *state[1:])
        return value, jax.tree.transpose(jax.tree.structure(weights), None, new)

    return jax.jit(train_step, donate_argnums=0).lower((weights,) * 3, 1.0, batch, batch)
