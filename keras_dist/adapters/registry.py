"""What we know of each class of Keras and KerasHub. Supporting one more class is one entry here.

An attention layer's ops are read from its trace, so its entry only says that it attends. A block of
experts has a part of its code replaced, so its entry says what that part computes, and
`experts.trial` checks that against the installed KerasHub.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras

from keras_dist.ops.experts.formulas import Clipped, Formula, Gated, approximate_gelu

ATTENTION = "attends, under its `attention_mask`"
DECODER = "a backbone whose tokens are known to meet only in attention"
MIXES_TOKENS = "carries state from token to token, outside attention"
POSITIONS = "takes each token's `positions`"
ROTARY_TABLES = "returns cosines and sines, for the positions from 0 on"
ROTARY_BY_LENGTH = "rotates by frequencies that depend on the sequence's length"
CALLS_CROSSENTROPY = "a metric that only gives its logits to Keras's cross-entropy"
NOT_FOR_TEXT = ("preprocessor", "vision_encoder", "audio_encoder", "interleave_embeddings")
"""The attributes of KerasHub's models that hold layers in which a text's tokens never meet."""
_HUB = "keras_hub.src.models."


class Experts(NamedTuple):
    """Describes a block that routes tokens, and whose "bank" sublayer runs all experts on them."""

    bank_class: str
    weights: tuple[str, ...]
    """The bank's attributes that the formula takes."""
    formula: Callable[[keras.Layer], Formula]
    """Gives the formula of one expert of this bank."""
    example: Mapping[str, object]
    """The arguments of a tiny block, beside `hidden_dim` and `num_experts`."""
    bank: str = "expert_bank"
    router: str | None = None
    top_k: str = "top_k"
    """This and the two before it are attributes of the block."""
    masks_by_rows: bool = False
    """Whether its balance loss looks for the rows of the attention mask that see a key."""


_GATE, _UP, _DOWN = (f"_expert_feedforward_{x}_dense" for x in ("gate", "intermediate", "output"))
_QWEN = {"moe_intermediate_dim": 4, "top_k": 2}

# KerasHub need not be installed, so its classes stand here by their paths inside its models.
_HUB_EXPERTS = {
    "gemma4.gemma4_decoder_block.Gemma4TextDecoderBlock": Experts(
        "gemma4.gemma4_moe.Gemma4MoEBlock",
        ("gate_proj", "up_proj", "down_proj", "per_expert_scale"),
        lambda _: Gated(approximate_gelu, activates_in_float32=True),
        dict.fromkeys(["intermediate_dim", "head_dim", "expert_intermediate_dim"], 4)
        | dict.fromkeys(["num_query_heads", "num_key_value_heads", "num_experts_per_token"], 2)
        | {"enable_moe_block": True},
        bank="moe_expert_bank",
        router="moe_router",
        top_k="moe_router.num_experts_per_token",
    ),
    "gpt_oss.gpt_oss_decoder.GptOssSparseMoeBlock": Experts(
        "gpt_oss.gpt_oss_decoder.GptOssExperts",
        ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias"),
        lambda bank: Clipped(bank.limit, bank.alpha),
        {"intermediate_dim": 4},
        bank="experts",
        router="router",
        top_k="router.top_k",
    ),
    "mixtral.mixtral_decoder.MixtralSparseMoeBlock": Experts(
        "mixtral.mixtral_decoder.MixtralMoeExperts",
        (_GATE, _UP, _DOWN),
        lambda bank: Gated(bank.activation, activates_in_float32=True),
        {"intermediate_dim": 4},
    ),
    "qwen3_5_moe.qwen3_5_moe_decoder.Qwen3_5MoeSparseMoeBlock": Experts(
        "qwen3_5_moe.qwen3_5_moe_decoder.Qwen3_5MoeExperts",
        (_GATE, _DOWN),
        lambda _: Gated(keras.ops.silu, is_joined=True, activates_in_float32=True),
        _QWEN | {"shared_expert_intermediate_size": 4},
    ),
    "qwen3_moe.qwen3_moe_decoder.Qwen3SparseMoeBlock": Experts(
        "qwen3_moe.qwen3_moe_decoder.Qwen3MoeExperts",
        (_GATE, _DOWN),
        lambda bank: Gated(bank.activation, is_joined=True),
        _QWEN | {"norm_top_k_prob": True},
        masks_by_rows=True,
    ),
    "qwen_moe.qwen_moe_decoder.QwenSparseMoeBlock": Experts(
        "qwen_moe.qwen_moe_decoder.QwenMoeExperts",
        (_GATE, _DOWN),
        lambda bank: Gated(bank.activation, is_joined=True),
        _QWEN | {"norm_top_k_prob": True, "shared_expert_intermediate_dim": 4},
        masks_by_rows=True,
    ),
}
_HUB_ATTENTION = """
    blip2.blip2_qformer.QFormerAttention
    bloom.bloom_attention.BloomAttention
    d_fine.d_fine_attention.DFineMultiheadAttention
    d_fine.d_fine_attention.DFineMultiscaleDeformableAttention
    deberta_v3.disentangled_attention_encoder.DisentangledAttentionEncoder
    deberta_v3.disentangled_self_attention.DisentangledSelfAttention
    dinov2.dinov2_layers.DINOV2Attention
    dinov3.dinov3_layers.DINOV3Attention
    esm.esm_attention.EsmSelfAttention
    falcon.falcon_attention.FalconAttention
    flux.flux_layers.SelfAttention
    flux.flux_maths.FluxRoPEAttention
    gemma.gemma_attention.CachedGemmaAttention
    gemma3.gemma3_attention.CachedGemma3Attention
    gemma3.gemma3_vision_encoder.Gemma3VisionAttention
    gemma3n.gemma3n_attention.Gemma3nAudioAttention
    gemma3n.gemma3n_attention.Gemma3nTextAttention
    gemma3n.gemma3n_audio_layers.Gemma3nAudioConformerAttention
    gemma4.gemma4_attention.Gemma4TextAttention
    gemma4.gemma4_attention.Gemma4VisionAttention
    gemma4.gemma4_audio_encoder.Gemma4AudioAttention
    gemma4.gemma4_audio_encoder.Gemma4AudioConformerAttention
    gpt_neo_x.gpt_neo_x_attention.GPTNeoXAttention
    gpt_oss.gpt_oss_attention.GptOssAttention
    llama.llama_attention.LlamaAttention
    mistral.mistral_attention.CachedMistralAttention
    mit.mit_layers.SegFormerMultiheadAttention
    mixtral.mixtral_attention.CachedMixtralAttention
    mobilenetv5.mobilenetv5_attention.Attention2d
    mobilenetv5.mobilenetv5_attention.MobileAttention
    mobilenetv5.mobilenetv5_attention.MultiQueryAttention2d
    moonshine.moonshine_multi_head_attention.MoonshineMultiHeadAttention
    pali_gemma.pali_gemma_vit.MultiHeadAttentionPooling
    pali_gemma.pali_gemma_vit.PaliGemmaVitAttention
    phi3.phi3_attention.Phi3Attention
    qwen.qwen_attention.QwenAttention
    qwen3.qwen3_attention.Qwen3Attention
    qwen3_5.qwen3_5_attention.Qwen3_5Attention
    qwen3_5.qwen3_5_vision_encoder.Qwen3_5VisionAttention
    qwen3_moe.qwen3_moe_attention.Qwen3MoeAttention
    qwen_moe.qwen_moe_attention.QwenMoeAttention
    roformer_v2.roformer_v2_attention.RoformerAttention
    sam.sam_layers.MultiHeadAttentionWithDownsampling
    sam.sam_layers.TwoWayMultiHeadAttention
    sam3.sam3_layers.SAM3Attention
    sam3.sam3_layers.SAM3RoPEAttention
    siglip.siglip_layers.SigLIPMultiHeadAttentionPooling
    smollm3.smollm3_layers.SmolLM3Attention
    swin_transformer.swin_transformer_layers.WindowAttention
    t5.t5_multi_head_attention.T5MultiHeadAttention
    t5gemma.t5gemma_attention.T5GemmaAttention
    t5gemma2.t5gemma2_attention.T5Gemma2Attention
    t5gemma2.t5gemma2_attention.T5Gemma2MergedAttention
    vae.vae_layers.Conv2DMultiHeadAttention
    video_prism.video_prism_layers.VideoPrismAttention
    vit_det.vit_layers.MultiHeadAttentionWithRelativePE
    whisper.whisper_cached_multi_head_attention.WhisperCachedMultiHeadAttention
    xlnet.relative_attention.TwoStreamRelativeAttention
""".split()
_HUB_DECODERS = """
    bloom.bloom_backbone.BloomBackbone
    falcon.falcon_backbone.FalconBackbone
    gemma.gemma_backbone.GemmaBackbone
    gemma3.gemma3_backbone.Gemma3Backbone
    gemma3n.gemma3n_backbone.Gemma3nBackbone
    gemma4.gemma4_backbone.Gemma4Backbone
    gpt2.gpt2_backbone.GPT2Backbone
    gpt_neo_x.gpt_neo_x_backbone.GPTNeoXBackbone
    gpt_oss.gpt_oss_backbone.GptOssBackbone
    llama.llama_backbone.LlamaBackbone
    mistral.mistral_backbone.MistralBackbone
    mixtral.mixtral_backbone.MixtralBackbone
    opt.opt_backbone.OPTBackbone
    phi3.phi3_backbone.Phi3Backbone
    qwen.qwen_backbone.QwenBackbone
    qwen3.qwen3_backbone.Qwen3Backbone
    qwen3_5.qwen3_5_backbone.Qwen3_5Backbone
    qwen3_5_moe.qwen3_5_moe_backbone.Qwen3_5MoeBackbone
    qwen3_moe.qwen3_moe_backbone.Qwen3MoeBackbone
    qwen_moe.qwen_moe_backbone.QwenMoeBackbone
    smollm3.smollm3_backbone.SmolLM3Backbone
""".split()
ENTRIES: dict[type | str, Any] = {
    keras.layers.Attention: ATTENTION,
    keras.layers.GroupQueryAttention: ATTENTION,
    keras.layers.MultiHeadAttention: ATTENTION,
    "keras_hub.src.layers.modeling.position_embedding.PositionEmbedding": POSITIONS,
    "keras_hub.src.layers.modeling.rotary_embedding.RotaryEmbedding": POSITIONS,
    "keras_hub.src.metrics.perplexity.Perplexity": CALLS_CROSSENTROPY,
    _HUB + "phi3.phi3_rotary_embedding.Phi3SuScaledRotaryEmbedding": ROTARY_BY_LENGTH,
    _HUB + "qwen3_5.qwen3_5_gated_delta_net.Qwen3_5GatedDeltaNet": MIXES_TOKENS,
    _HUB + "rwkv7.rwkv7_layer.RWKV7_Block": MIXES_TOKENS,
    _HUB + "smollm3.smollm3_layers.SmolLM3RotaryEmbedding": ROTARY_TABLES,
    **{_HUB + path: DECODER for path in _HUB_DECODERS},
    **{_HUB + path: ATTENTION for path in _HUB_ATTENTION},
    **{_HUB + path: entry for path, entry in _HUB_EXPERTS.items()},
}


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def find(layer: object) -> tuple[type, Any]:
    """Returns the nearest of the layer's classes that has an entry, and that entry, or None."""
    found = ((x, ENTRIES.get(x) or ENTRIES.get(path_of(x))) for x in type(layer).__mro__)
    return next((pair for pair in found if pair[1]), (type(layer), None))


def bank_class_of(layer: object) -> type | None:
    """Returns the registered class of banks of experts that the layer is an instance of."""
    paths = {_HUB + x.bank_class for x in ENTRIES.values() if isinstance(x, Experts)}
    return next((kind for kind in type(layer).__mro__ if path_of(kind) in paths), None)


def hub_modules() -> set[str]:
    return {path.rpartition(".")[0] for path in ENTRIES if isinstance(path, str)}
