"""Seeded models that are awkward but legitimate: one technique's layer, used in one unusual way."""

import functools
import random
import types
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from integration_tests.parity import fsdp, integers

WIDTH, WORDS, ROWS, LENGTH = 8, 4100, 8, 160
_ELSEWHERE = {}


class Technique(NamedTuple):
    base: type
    make: Callable
    """From a class, to a layer."""
    hook: str
    """The property or method that is overridden."""
    apply: Callable = lambda layer, x, ids: x + layer(x)
    options: dict = {}  # noqa: RUF012
    is_head: bool = False


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = layers.Dense(16, "tanh"), layers.Dense(WIDTH)

    def inner(self, x):
        return self.up(x)

    def call(self, x):
        return self.down(self.inner(x))


def _tuned(kind):
    layer = kind(WIDTH)
    layer.build((None, WIDTH))
    layer.enable_lora(2, b_initializer="normal")
    return layer


def _experts():
    from keras_hub.src.models.mixtral import mixtral_decoder as hub

    def make(kind):
        block = hub.MixtralSparseMoeBlock(WIDTH, 8, 4, 2)
        block.build((None, None, WIDTH))
        block.expert_bank.__class__ = kind
        return block

    return Technique(
        hub.MixtralMoeExperts, make, "call", lambda layer, x, ids: x + layer(x, training=False)[0]
    )


TECHNIQUES = {
    "lookup": lambda: Technique(
        layers.Embedding,
        lambda kind: kind(2**14, WIDTH),
        "embeddings",
        lambda f, x, ids: x + f(ids),
    ),
    "lora": lambda: Technique(layers.Dense, _tuned, "kernel"),
    "head": lambda: Technique(
        layers.Dense, lambda kind: kind(WORDS), "kernel", lambda f, x, ids: f(x), is_head=True
    ),
    "after the head": lambda: Technique(
        layers.Identity, lambda kind: kind(), "call", lambda f, x, ids: f(x), is_head=True
    ),
    "remat": lambda: Technique(Block, lambda kind: kind(), "inner", options={"remat": "full"}),
    "attention": lambda: Technique(
        layers.MultiHeadAttention,
        lambda kind: kind(2, 4, dropout=0.1, use_bias=False),
        "_masked_softmax",
        lambda layer, x, ids: x + layer(x, x, use_causal_mask=True),
    ),
    "experts": _experts,
}
QUIRKS = ["override", "patch", "attribute", "tuple", "object", "global", "losses"]


def _scaled(base, name, gain_of):
    """That property or method, times a gain."""
    own = getattr(base, name)
    if isinstance(own, property):
        return property(lambda self: own.fget(self) * gain_of(self))
    return functools.wraps(own)(lambda self, *a, **k: own(self, *a, **k) * gain_of(self))


def _subclass(technique, quirk, gain):
    base, hook = technique.base, technique.hook

    @functools.wraps(base.call)
    def call(self, *args, **kwargs):
        result = base.call(self, *args, **kwargs)
        left = ops.mean(ops.square(result))
        if quirk == "losses":
            self.add_loss(left)
        elif quirk == "tuple":
            self.left = ("squares", (left,))
        else:
            (self.cache.items if quirk == "object" else _ELSEWHERE)["squares"] = left
        return result

    changes = {
        "override": {hook: _scaled(base, hook, lambda _: gain)},
        "attribute": {hook: _scaled(base, hook, lambda self: self.gain), "gain": 1.0},
        "patch": {},
    }.get(quirk, {"call": call})
    return type(f"Awkward{base.__name__}", (base,), changes) if changes else base


class Host(layers.Layer):
    """Calls two layers of a technique, the second one twice, or calls a head."""

    def __init__(self, name, quirk, gain):
        super().__init__()
        technique = TECHNIQUES[name]()
        kind = _subclass(technique, quirk, gain)
        self.settings = types.SimpleNamespace(
            technique=technique, quirk=quirk, gain=gain, kind=kind
        )
        self.head = layers.Dense(WORDS) if name == "after the head" else None
        self.parts = [technique.make(kind) for _ in range(1 if technique.is_head else 2)]
        for layer in map(self.inner_of, self.parts):
            vars(layer)["cache"] = types.SimpleNamespace(items={})
            if quirk == "patch":
                is_method = not isinstance(getattr(kind, technique.hook), property)
                name = technique.hook if is_method else "call"
                vars(layer)[name] = types.MethodType(_scaled(kind, name, lambda _: gain), layer)

    def inner_of(self, part):
        return getattr(part, "expert_bank", part)

    def call(self, x, ids):
        own, x = self.settings, self.head(x) if self.head else x
        for index, part in enumerate(self.parts + self.parts[1:]):
            layer = self.inner_of(part)
            vars(layer)["gain"] = own.gain ** (index + 1)
            x = own.technique.apply(part, x, ids)
            vars(layer)["gain"] = 1.0
            read = {
                "tuple": lambda: layer.left[1][0],  # noqa: B023
                "object": lambda: layer.cache.items["squares"],  # noqa: B023
                "global": lambda: _ELSEWHERE["squares"],
                "losses": lambda: sum(layer.losses, ops.zeros(())),  # noqa: B023
            }
            if own.quirk in read:
                self.add_loss(3 * read[own.quirk]())
        return x


class Drawn(NamedTuple):
    technique: str
    quirk: str
    gain: float

    def build(self):
        ids = keras.Input((LENGTH,), dtype="int32")
        x = Host(*self)(
            layers.Embedding(64, WIDTH, keras.initializers.RandomNormal(0, 1))(ids), ids
        )
        is_head = TECHNIQUES[self.technique]().is_head
        model = keras.Model(ids, x if is_head else layers.Dense(64)(x))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), loss)
        return model

    def distribution(self):
        return fsdp(**TECHNIQUES[self.technique]().options)

    def batch(self):
        tokens = integers(64, ROWS, LENGTH + 1)
        return tokens[:, :-1], np.ascontiguousarray(tokens[:, 1:])


def draw(seed, technique=None, quirk=None):
    own = random.Random(f"{seed} {technique} {quirk}")
    names = [name for name in TECHNIQUES if name != "experts"]  # Those need KerasHub.
    # The gain is cubed. With a larger one, a step diverges and magnifies rounding.
    gain = own.choice([0.25, 1.5])
    return Drawn(technique or own.choice(names), quirk or own.choice(QUIRKS), gain)
