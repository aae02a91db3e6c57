"""A decoder of Keras's own layers, which the check trains with and without keras-dist."""

from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_dist.adapters.experts.layer import MixtureOfExperts
from keras_dist.core.types import Nested, Tensor


class Decoder(NamedTuple):
    depth: int
    width: int
    heads: int
    """The number of attention heads. With 0, the blocks have no attention."""
    vocabulary: int
    tokens: int
    dtype: str = "float32"
    dropout: float = 0
    experts: int = 0
    is_packed: bool = False
    initializer: str = "glorot_uniform"

    def __str__(self) -> str:
        return (
            f"a decoder of depth {self.depth}, width {self.width:,} and {self.vocabulary:,} words "
            f"on {self.tokens:,} tokens a row, in {self.dtype}"
        )

    @property
    def options(self) -> dict[str, str]:
        """The keyword arguments for a layer that has a kernel."""
        return {"dtype": self.dtype, "kernel_initializer": self.initializer}

    def build(self, optimizer: keras.Optimizer) -> keras.Model:
        tokens, documents = (keras.Input((self.tokens,), dtype="int32") for _ in range(2))
        embed = layers.Embedding(self.vocabulary, self.width, self.initializer, dtype=self.dtype)
        x = embed(tokens)
        for _ in range(self.depth):
            x = _Block(self, dtype=self.dtype)(x, documents)
        x = layers.RMSNormalization(dtype=self.dtype)(x)
        logits = layers.Dense(self.vocabulary, use_bias=False, **self.options)(x)
        model = keras.Model([tokens, documents], logits)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    def batch(self, rows: int, is_padded: bool = False) -> tuple[Nested, np.ndarray]:
        random, places = np.random.default_rng(0), np.arange(self.tokens)
        text = random.integers(self.vocabulary, size=(rows, self.tokens + 1), dtype="int32")
        ends = np.sort(random.integers(1, self.tokens, size=(rows, 3, 1)), 1)
        documents = 1 + self.is_packed * (places >= ends[:, :2]).sum(1)
        documents = documents * ((places < ends[:, 2]) | (not is_padded))
        return [text[:, :-1], documents.astype("int32")], text[:, 1:]


class _Block(layers.Layer):
    def __init__(self, sizes: Decoder, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.is_packed, width, dtype = sizes.is_packed, sizes.width, sizes.dtype
        self.attention = self.experts = None
        if sizes.heads:
            self.attention_norm = layers.RMSNormalization(dtype=dtype)
            shape = width // sizes.heads, sizes.heads, sizes.heads // 2
            self.attention = layers.GroupQueryAttention(
                *shape, sizes.dropout, use_bias=False, **sizes.options
            )
        self.norm = layers.RMSNormalization(dtype=dtype)
        if sizes.experts:
            self.experts = MixtureOfExperts(sizes.experts, 2, width, dtype=dtype)
        else:
            self.gate, self.up, self.down = (
                layers.Dense(n, use_bias=False, **sizes.options)
                for n in (4 * width, 4 * width, width)
            )

    def build(self, shape: tuple[int, ...]) -> None:
        self.call(keras.KerasTensor(shape), keras.KerasTensor(shape[:2], "int32"))

    def call(self, x: Tensor, documents: Tensor) -> Tensor:
        if self.attention:
            # XLA takes a minute to fold the constants of `use_causal_mask` at 1,024 tokens.
            places = ops.arange(x.shape[1])
            sees = ops.logical_and(documents[:, None, :] > 0, places[:, None] >= places)
            if self.is_packed:
                same_document = ops.equal(documents[:, :, None], documents[:, None, :])
                sees = ops.logical_and(sees, same_document)
            y = self.attention_norm(x)
            x = x + self.attention(y, y, attention_mask=sees)
        y = self.norm(x)
        y = self.experts(y) if self.experts else self.down(ops.silu(self.gate(y)) * self.up(y))
        return x + y
