"""KerasHub's mixtures of experts. A block's own code routes, and only its experts are replaced."""

import functools
import inspect
import re
import zlib
from collections.abc import Callable
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

import keras

from keras_dist.parallel import overrides
from keras_dist.parallel.experts.formulas import Clipped, Formula, Gated, approximate_gelu


class Family(NamedTuple):
    bank: str
    """The block's attribute for the layer that holds the experts."""
    weights: tuple[str, ...]
    """The bank's attributes, in the formula's order."""
    formula: Callable[[keras.Layer], Formula]
    checksums: tuple[int, ...]
    """Of the `call` of the block, of the bank and of the router, as we know them."""
    router: str | None = None
    top_k: str = "top_k"
    masks_by_rows: bool = False
    """Whether its balance loss looks for the rows of the attention mask that see a key."""


_GATE, _UP, _DOWN = (f"_expert_feedforward_{x}_dense" for x in ("gate", "intermediate", "output"))
_QWEN = Family(
    "expert_bank",
    (_GATE, _DOWN),
    lambda bank: Gated(bank.activation, is_joined=True),
    (0x24F8B017, 0xC9199FBA),
    masks_by_rows=True,
)
_FAMILIES = {
    "MixtralSparseMoeBlock": Family(
        "expert_bank",
        (_GATE, _UP, _DOWN),
        lambda bank: Gated(bank.activation, activates_in_float32=True),
        (0xAFBED748, 0x3B4326EF),
    ),
    "QwenSparseMoeBlock": _QWEN,
    "Qwen3SparseMoeBlock": _QWEN._replace(checksums=(0x27F0B11D, 0xC9199FBA)),
    "Qwen3_5MoeSparseMoeBlock": Family(
        "expert_bank",
        (_GATE, _DOWN),
        lambda _: Gated(keras.ops.silu, is_joined=True, activates_in_float32=True),
        (0xB376ABDB, 0xE9EF09E4),
    ),
    "GptOssSparseMoeBlock": Family(
        "experts",
        ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"),
        lambda bank: Clipped(bank.limit, bank.alpha),
        (0x2B9E79EA, 0x8361A126, 0x97301839),
        router="router",
        top_k="router.top_k",
    ),
    "Gemma4TextDecoderBlock": Family(
        "moe_expert_bank",
        ("gate_proj", "up_proj", "down_proj", "per_expert_scale"),
        lambda _: Gated(approximate_gelu, activates_in_float32=True),
        (0x76FF5170, 0x2C5A83B2, 0xFCE630CE),
        router="moe_router",
        top_k="moe_router.num_experts_per_token",
    ),
}
_BANK = re.compile(r"\w+Experts|\w+MoEBlock")
_BLOCK = re.compile(r"\w+SparseMoeBlock")
_UNKNOWN = Family("", (), lambda _: Gated(approximate_gelu), ())


def _hub_names(kind: type) -> list[str]:
    return [owner.__name__ for owner in kind.__mro__ if owner.__module__.startswith("keras_hub.")]


def is_bank(layer: keras.Layer) -> bool:
    return any(map(_BANK.fullmatch, _hub_names(type(layer))))


def family_of(layer: keras.Layer) -> Family | None:
    """If the layer is one of KerasHub's blocks of experts, be it one that we know or not."""
    for name in _hub_names(type(layer)):
        family = _FAMILIES.get(name)
        if _BLOCK.fullmatch(name) or (family and getattr(layer, "enable_moe_block", False)):
            return family or _UNKNOWN
    return None


def obstacle(block: keras.Layer, family: Family) -> str | None:
    """None if its code is, but for comments and spacing, that for which the formula was written."""
    parts: list[Any] = [
        block,
        *(getattr(block, name, None) for name in (family.bank, family.router) if name),
    ]
    codes = (getattr(getattr(part, "call", None), "__code__", None) for part in parts)
    bank: Any = getattr(block, family.bank, None)
    is_known = tuple(map(_checksum, codes)) == family.checksums
    if not is_known or not all(hasattr(bank, name) for name in family.weights):
        return "its code is not the one that keras-dist knows"
    for part in parts[1:]:
        base = next(kind for kind in type(part).__mro__ if "call" in vars(kind))
        if cause := overrides.obstacle(part, base, "call"):
            return f"in {part.name!r}, {cause}"
        if type(part).__call__ is not keras.Layer.__call__:
            return f"{type(part).__name__} overrides `__call__`"
    if bank.activity_regularizer is not None:
        return "the experts' outputs have a regularizer"
    if not overrides.is_from_keras(getattr(bank, "activation", keras.ops.silu)):
        return "the experts' activation is not one of Keras's"
    return None


def top_k_of(block: keras.Layer, family: Family) -> int:
    return attrgetter(family.top_k)(block)


@functools.lru_cache(256)
def _checksum(code: CodeType | None) -> int | None:
    try:
        source = inspect.getsource(code) if code else ""
    except OSError:
        return None
    return zlib.crc32(re.sub(r"#.*|[\s,]", "", source).encode())
