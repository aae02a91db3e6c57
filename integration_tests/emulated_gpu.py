"""cuDNN and tokamax on CPUs: stand-ins that take their arguments, and use the plain formula.

The one for cuDNN follows its documented behaviour, and leaves NaN wherever cuDNN writes nothing.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as library

from keras_dist.backends.jax.gpus import Gpu
from keras_dist.backends.jax.kernels import tokamax_library
from keras_dist.backends.jax.kernels.attention import choice, cudnn, mosaic
from keras_dist.ops import kernel_trials

H100 = Gpu((9, 0), 91200)


def cudnn_mask(shape, mask_type, window, q_seqlen, kv_seqlen):
    """What cuDNN's arguments mean: the mask, and the rows and keys in use."""
    batch, rows, columns = shape
    row, column = jnp.arange(rows)[None], jnp.arange(columns)[None]
    is_row, is_key = jnp.ones((batch, rows), bool), jnp.ones((batch, columns), bool)
    sees = jnp.ones(shape, bool)
    if "PADDING" in mask_type:
        is_row, is_key = row < q_seqlen[:, None], column < kv_seqlen[:, None]
    if "CAUSAL" in mask_type:
        sees &= column[:, None] <= row[..., None]
    if window is not None:
        sees &= column[:, None] > row[..., None] - window
    return sees & is_row[..., None] & is_key[:, None], is_row, is_key


def cudnn_attention(query, key, value, bias, *, mask, q_seqlen, kv_seqlen, **options):
    (batch, rows, heads, width), columns = query.shape, key.shape[1]
    assert rows % 2 == columns % 2 == width % 8 == 0
    kind, scale = options["mask_type"].name, options["scale"]
    window = options["sliding_window_length"]
    layout = cudnn_mask((batch, rows, columns), kind, window, q_seqlen, kv_seqlen)
    bias = library.combine_bias_and_mask(bias, mask, query.dtype)

    def repeated(x):
        return jnp.repeat(x.astype("float32"), heads // x.shape[2], 2)

    def scores_of(query, key, bias, sees):
        scores = jnp.einsum("bthd,bshd->bhts", repeated(query), repeated(key)) * scale
        return jnp.where(sees[:, None], scores if bias is None else scores + bias, -jnp.inf)

    def unwritten(x, flags):
        return jnp.where(flags[..., None, None], x, jnp.nan).astype(query.dtype)

    def forward(query, key, value, bias, layout):
        sees, is_row, _ = layout
        scores = scores_of(query, key, bias, sees)
        output = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), repeated(value))
        lse = jnp.where(is_row[:, None], jax.nn.logsumexp(scores, -1), jnp.nan)
        output = unwritten(output, is_row)
        return (output, lse), (query, key, value, bias, layout, output, lse)

    def backward(saved, upstreams):
        query, key, value, bias, (sees, is_row, is_key), output, lse = saved
        upstream, output = (
            jnp.where(is_row[..., None, None], repeated(x), 0) for x in (upstreams[0], output)
        )
        scores, pull_back = jax.vjp(functools.partial(scores_of, sees=sees), query, key, bias)
        lse = jnp.where(is_row[:, None], lse, 0)
        weights = jnp.exp(scores - lse[..., None])
        gains = jnp.einsum("bthd,bshd->bhts", upstream, repeated(value))
        means = jnp.einsum("bthd,bthd->bht", upstream, output)[..., None]
        d_query, d_key, d_bias = pull_back(weights * (gains - means))
        (d_value,) = jax.vjp(repeated, value)[1](jnp.einsum("bhts,bthd->bshd", weights, upstream))
        return (
            unwritten(d_query, is_row),
            unwritten(d_key, is_key),
            unwritten(d_value, is_key),
            d_bias,
            None,
        )

    attend = jax.custom_vjp(lambda *x: forward(*x)[0])
    attend.defvjp(forward, backward)
    results = attend(query, key, value, bias, layout)
    return results if options["return_residual"] else results[0]


def mosaic_gradients(statistics, output, upstream, q, k, v, *, bias, mask, **options):
    """As the kernel takes them, from what it is given. tokamax's XLA ops would ignore `output`."""
    cap, sees = options["logits_soft_cap"], mask.as_array(q.shape[1], k.shape[1])

    def repeated(x):
        return jnp.repeat(x.astype("float32"), q.shape[2] // x.shape[2], 2)

    def scores_of(q, k, bias):
        scores = jnp.einsum("bthd,bshd->bhts", repeated(q), repeated(k)) * options["logits_scale"]
        scores = scores if bias is None else scores + bias
        scores = scores if cap is None else cap * jnp.tanh(scores / cap)
        return jnp.where(True if sees is None else sees, scores, -jnp.inf)

    scores, pull_back = jax.vjp(scores_of, q, k, bias)
    weights = jnp.exp(scores - statistics[0][..., None]) / statistics[1][..., None]
    gains = jnp.einsum("bthd,bshd->bhts", repeated(upstream), repeated(v))
    means = jnp.einsum("bthd,bthd->bht", repeated(upstream), repeated(output))[..., None]
    found = dict(zip(("q", "k", "bias"), pull_back(weights * (gains - means)), strict=True))
    by_head = jnp.einsum("bhts,bthd->bshd", weights, repeated(upstream))
    return found | {"v": jax.vjp(repeated, v)[1](by_head)[0]}


@dataclass(frozen=True)
class Broken:
    """An attention kernel that fails to "compile", or has one of its results a tenth too large."""

    kernel: object
    wrong: str

    @property
    def name(self):
        return self.kernel.name

    def refusal(self, call):
        return self.kernel.refusal(call)

    def forward(self, call, x):
        if self.wrong == "compile":
            raise RuntimeError("No engine was found.")
        output, lse = self.kernel.forward(call, x)
        return output * 1.1 if self.wrong == "output" else output, lse

    def backward(self, *arguments):
        found = zip(("query", "key", "value", ""), self.kernel.backward(*arguments), strict=True)
        return tuple(x * 1.1 if name == self.wrong else x for name, x in found)


def emulate(monkeypatch, *names, gpu=H100):
    """CPUs then take the kernels of those names, "cudnn" and "tokamax", in that order."""
    kernels = {"cudnn": cudnn.Cudnn(gpu), "tokamax": mosaic.Mosaic(gpu)}
    monkeypatch.setattr(library, "dot_product_attention", cudnn_attention)
    if "tokamax" in names:
        base = tokamax_library.internal("ops.attention.base")
        by_xla = base.DotProductAttention(vjp=mosaic_gradients)
        monkeypatch.setattr(mosaic, "operation", lambda: by_xla)
    monkeypatch.setattr(choice, "kernels_for", lambda _: [kernels[name] for name in names])


def without_trials(monkeypatch):
    """For tests of many cases, which compare with the formula themselves."""
    monkeypatch.setattr(kernel_trials, "fault_in", lambda *_: None)
    monkeypatch.setattr(kernel_trials, "faults", {})
