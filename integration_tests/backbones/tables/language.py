"""Tiny text and speech backbones."""

import numpy as np
from keras_hub import models

from integration_tests.backbones.tables.tiny import (
    CHANNELS,
    SEQUENCE_LENGTH,
    VOCABULARY_SIZE,
    WIDTH,
    Tiny,
)


def _enlarge_weights(model):
    """For a model that starts with weights so small that its gradients are lost in rounding."""
    rng = np.random.default_rng(1)
    model.set_weights(
        [rng.normal(0.0, 0.3, weight.shape).astype(weight.dtype) for weight in model.weights]
    )


_FULL_ATTENTION = ["full_attention"]
_T5_GEMMA = {"encoder_layer_types": _FULL_ATTENTION, "decoder_layer_types": _FULL_ATTENTION}
_QWEN_3_5 = {
    "num_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}

BACKBONES = [
    Tiny(models.AlbertBackbone),
    Tiny(models.BartBackbone),
    Tiny(models.BertBackbone),
    Tiny(models.BloomBackbone),
    Tiny(models.CLIPTextEncoder),
    Tiny(models.DistilBertBackbone),
    Tiny(models.ESMBackbone),
    Tiny(models.ElectraBackbone),
    Tiny(models.FNetBackbone),
    Tiny(models.FalconBackbone),
    Tiny(models.GPT2Backbone),
    Tiny(models.GPTNeoXBackbone),
    Tiny(models.GemmaBackbone),
    Tiny(models.GptOssBackbone),
    Tiny(models.Llama3Backbone),
    Tiny(models.LlamaBackbone),
    Tiny(models.MetaCLIP2TextEncoder),
    Tiny(models.MistralBackbone),
    Tiny(models.MixtralBackbone),
    Tiny(models.OPTBackbone),
    Tiny(models.Phi3Backbone),
    Tiny(models.Qwen3Backbone),
    Tiny(models.Qwen3MoeBackbone),
    Tiny(models.QwenBackbone),
    Tiny(models.QwenMoeBackbone),
    Tiny(models.RobertaBackbone),
    Tiny(models.RoformerV2Backbone),
    Tiny(models.SigLIPTextEncoder),
    Tiny(models.T5Backbone),
    Tiny(models.XLMRobertaBackbone),
    Tiny(models.XLNetBackbone),
    Tiny(models.DebertaV3Backbone, bucket_size=4),
    Tiny(models.EdRecBackbone, num_layers_enc=1, num_layers_dec=1),
    Tiny(
        models.Gemma3nBackbone,
        text_hidden_size=WIDTH,
        num_hidden_layers=1,
        pad_token_id=0,
        intermediate_size=[48],
        hidden_activation="gelu_approximate",
        layer_types=_FULL_ATTENTION,
        sliding_window=4,
        rope_theta=10_000.0,
        vocab_size_per_layer_input=VOCABULARY_SIZE,
        hidden_size_per_layer_input=16,
        altup_num_inputs=4,
        laurel_rank=8,
    ),
    Tiny(models.Qwen3_5Backbone, **_QWEN_3_5),
    Tiny(models.Qwen3_5MoeBackbone, **_QWEN_3_5),
    Tiny(
        models.RWKV7Backbone,
        adjust=_enlarge_weights,
        gate_lora=8,
        mv_lora=8,
        aaa_lora=8,
        decay_lora=8,
    ),
    Tiny(
        models.SmolLM3Backbone,
        attention_bias=False,
        attention_dropout=0.0,
        rope_layer_enabled_list=[True],
        layer_types=_FULL_ATTENTION,
        mlp_bias=False,
        layer_norm_epsilon=1e-6,
        rope_theta=10_000.0,
        partial_rotary_factor=1.0,
    ),
    Tiny(models.T5Gemma2Backbone, **_T5_GEMMA),
    Tiny(models.T5GemmaBackbone, **_T5_GEMMA),
    Tiny(models.MoonshineBackbone, filter_dim=WIDTH, feedforward_expansion_factor=1),
    Tiny(
        models.WhisperBackbone,
        num_mels=CHANNELS,
        max_encoder_sequence_length=SEQUENCE_LENGTH,
        max_decoder_sequence_length=SEQUENCE_LENGTH,
    ),
]
