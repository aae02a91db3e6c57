"""Tiny backbones that take both text and images."""

from keras_hub import layers, models

# The VAE has no public name, and Stable Diffusion 3 cannot be built without one.
from keras_hub.src.models.vae.vae_backbone import VAEBackbone

from integration_tests.backbones.tables.tiny import (
    CHANNELS,
    DENOISING_STEPS,
    IMAGE_SIZE,
    PATCH_SIZE,
    SEQUENCE_LENGTH,
    WIDTH,
    Tiny,
)


def _two_towers(backbone, vision_encoder, text_encoder, **arguments):
    return Tiny(
        backbone,
        vision_encoder=Tiny(vision_encoder),
        text_encoder=Tiny(text_encoder),
        **arguments,
    )


def _adjust_diffusion(backbone):
    # The scheduler cannot make its table from a traced number of steps.
    backbone.scheduler.set_sigmas(DENOISING_STEPS)
    # Normalizing tiny embeddings magnifies rounding, until two runs on one device disagree.
    for weight in backbone.weights:
        if weight.path.endswith("/embeddings"):
            weight.assign(weight * 20)


BACKBONES = [
    _two_towers(
        models.CLIPBackbone, models.CLIPVisionEncoder, models.CLIPTextEncoder, projection_dim=16
    ),
    _two_towers(
        models.MetaCLIP2Backbone,
        models.MetaCLIP2VisionEncoder,
        models.MetaCLIP2TextEncoder,
        projection_dim=16,
    ),
    _two_towers(models.SigLIPBackbone, models.SigLIPVisionEncoder, models.SigLIPTextEncoder),
    Tiny(
        models.BLIP2Backbone,
        vision_encoder=Tiny(
            models.BLIP2VisionEncoder,
            use_patch_bias=True,
            use_class_token=True,
            use_mha_bias=True,
            use_mlp_bias=True,
            dropout_rate=0.0,
            layer_norm_epsilon=1e-6,
            initializer_range=0.02,
        ),
        qformer=Tiny(
            models.BLIP2QFormer,
            num_query_tokens=4,
            vision_dim=WIDTH,
            cross_attention_frequency=1,
            dropout=0.0,
            layer_norm_epsilon=1e-6,
        ),
        language_model=Tiny(
            models.BLIP2CustomOPT,
            num_query_tokens=4,
            qformer_hidden_dim=WIDTH,
            dropout=0.0,
            max_sequence_length=2 * SEQUENCE_LENGTH,
        ),
    ),
    Tiny(
        models.FluxBackbone,
        input_channels=CHANNELS,
        mlp_ratio=2.0,
        depth=1,
        depth_single_blocks=1,
        axes_dim=[2, 2, 4],
        theta=10_000,
        use_bias=True,
        guidance_embed=True,
        image_shape=(4, CHANNELS),
        image_ids_shape=(4, 3),
        text_shape=(SEQUENCE_LENGTH, CHANNELS),
        text_ids_shape=(SEQUENCE_LENGTH, 3),
        y_shape=(CHANNELS,),
    ),
    Tiny(
        models.Gemma3Backbone,
        vision_encoder=Tiny(models.Gemma3VisionEncoder, output_dim=WIDTH, pool_size=2),
    ),
    Tiny(
        models.Gemma4Backbone,
        vision_encoder=Tiny(
            models.Gemma4VisionEncoder, output_dim=WIDTH, pool_size=2, position_embedding_size=4
        ),
    ),
    Tiny(
        models.PARSeqBackbone,
        image_encoder=Tiny(models.ViTBackbone, use_class_token=False),
        max_label_length=SEQUENCE_LENGTH - 1,
        num_decoder_heads=4,
        decoder_mlp_dim=48,
    ),
    Tiny(
        models.PaliGemmaBackbone,
        vit_patch_size=PATCH_SIZE,
        vit_num_heads=4,
        vit_hidden_dim=WIDTH,
        vit_num_layers=1,
        vit_intermediate_dim=48,
    ),
    Tiny(
        models.SAM3PromptableConceptBackbone,
        vision_encoder=Tiny(
            layers.SAM3VisionEncoder,
            fpn_hidden_dim=WIDTH,
            fpn_scale_factors=[2.0, 1.0, 0.5],
            pretrain_image_shape=(IMAGE_SIZE, IMAGE_SIZE, 3),
            window_size=2,
            global_attn_indexes=[0],
        ),
        text_encoder=Tiny(layers.SAM3TextEncoder),
        geometry_encoder=Tiny(layers.SAM3GeometryEncoder, roi_size=2),
        detr_encoder=Tiny(layers.SAM3DetrEncoder),
        detr_decoder=Tiny(layers.SAM3DetrDecoder, num_queries=4),
        mask_decoder=Tiny(layers.SAM3MaskDecoder, num_upsampling_stages=1),
    ),
    Tiny(
        models.StableDiffusion3Backbone,
        adjust=_adjust_diffusion,
        mmdit_patch_size=2,
        mmdit_hidden_dim=WIDTH,
        mmdit_num_layers=1,
        mmdit_num_heads=4,
        mmdit_position_size=4,
        mmdit_qk_norm=None,
        mmdit_dual_attention_indices=None,
        vae=Tiny(
            VAEBackbone,
            # Four stages, because the latents must be an eighth of the image.
            encoder_num_filters=[WIDTH] * 4,
            encoder_num_blocks=[1] * 4,
            decoder_num_filters=[WIDTH] * 4,
            decoder_num_blocks=[1] * 4,
        ),
        clip_l=Tiny(models.CLIPTextEncoder, intermediate_output_index=0, name="clip_l"),
        clip_g=Tiny(models.CLIPTextEncoder, intermediate_output_index=0, name="clip_g"),
    ),
]
