"""Tiny image and video backbones."""

import keras
from keras_hub import layers, models

from integration_tests.backbones.tables.tiny import (
    CHANNELS,
    IMAGE_SIZE,
    PATCH_SIZE,
    WIDTH,
    Tiny,
)

_STEM_CHANNELS = 4  # BASNet makes its decoder eight times as wide.


def _stackwise(**arguments):
    return {f"stackwise_{name}": value for name, value in arguments.items()}


def _resnet(stacks, **arguments):
    return Tiny(
        models.ResNetBackbone,
        input_conv_filters=[_STEM_CHANNELS],
        input_conv_kernel_sizes=[3],
        block_type="bottleneck_block",
        **_stackwise(
            num_filters=[64] + [4] * (stacks - 1),  # The constructor insists on 64.
            num_blocks=[1] * stacks,
            num_strides=[1] + [2] * (stacks - 1),
        ),
        **arguments,
    )


def _smooth_relus(model):
    """Swaps ReLU for SiLU, in a model too deep to compare otherwise.

    Among a million ReLUs, rounding puts a few on the other side of zero. One device's own updates
    then move by a quarter when the weights change in their last bit.
    """
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            _smooth_relus(layer)
        elif getattr(layer, "activation", None) is keras.activations.relu:
            layer.activation = keras.activations.silu


_DINO_V2 = Tiny(models.DINOV2Backbone, position_embedding_shape=(IMAGE_SIZE, IMAGE_SIZE, 3))
_HG_NET = Tiny(
    models.HGNetV2Backbone,
    depths=[1],
    embedding_size=CHANNELS,
    hidden_sizes=[WIDTH],
    stem_channels=[3, CHANNELS, CHANNELS],
    hidden_act="relu",
    use_learnable_affine_block=True,
    stackwise_stage_filters=[(CHANNELS, CHANNELS, WIDTH, 1, 1, 3)],
    apply_downsample=[False],
    use_lightweight_conv_block=[True],
    out_features=["stage1"],
)
_MIT = Tiny(
    models.MiTBackbone,
    hidden_dims=[WIDTH],
    layerwise_depths=[1],
    layerwise_num_heads=[4],
    layerwise_sr_ratios=[2],
    layerwise_patch_sizes=[3],
    layerwise_strides=[4],
    max_drop_path_rate=0.1,
)
_VIT_DET = Tiny(
    models.ViTDetBackbone, global_attention_layer_indices=[0], num_output_channels=WIDTH
)

BACKBONES = [
    Tiny(models.CLIPVisionEncoder),
    Tiny(models.DINOV3Backbone),
    Tiny(models.DeiTBackbone),
    Tiny(models.MetaCLIP2VisionEncoder),
    Tiny(models.SigLIPVisionEncoder),
    Tiny(models.ViTBackbone),
    _DINO_V2,
    _HG_NET,
    _MIT,
    _VIT_DET,
    _resnet(stacks=1),
    Tiny(
        models.BASNetBackbone,
        image_encoder=_resnet(stacks=4, image_shape=(None, None, 3)),
        adjust=_smooth_relus,
        num_classes=4,
        projection_filters=_STEM_CHANNELS,
        # Halved five times. Batch statistics of a single pixel would amplify rounding.
        image_shape=(64, 64, 3),
    ),
    Tiny(
        models.CSPNetBackbone,
        stem_filters=CHANNELS,
        stem_kernel_size=3,
        stem_strides=2,
        block_type="dark_block",
        stage_type="csp",
        expand_ratio=[2.0],
        **_stackwise(depth=[1], strides=[1], num_filters=[WIDTH]),
    ),
    Tiny(
        models.DFineBackbone,
        backbone=_HG_NET,
        anchor_image_size=(IMAGE_SIZE, IMAGE_SIZE),
        feat_strides=[4],
        num_feature_levels=1,
        encoder_in_channels=[WIDTH],
        encode_proj_layers=[0],
        encoder_ffn_dim=48,
        num_encoder_layers=1,
        hidden_expansion=1.0,
        depth_multiplier=0.34,
        decoder_in_channels=[WIDTH],
        decoder_attention_heads=4,
        decoder_ffn_dim=48,
        decoder_n_points=[2],
        eval_idx=-1,
        lqe_hidden_dim=16,
        num_lqe_layers=2,
        num_labels=4,
        num_queries=4,
        num_denoising=0,
        learn_initial_query=False,
    ),
    Tiny(
        models.DeepLabV3Backbone,
        image_encoder=_resnet(stacks=1, image_shape=(8, 8, 3)),
        image_shape=(8, 8, 3),
        spatial_pyramid_pooling_key="P2",
        upsampling_size=2,
        dilation_rates=[2],
    ),
    Tiny(models.DenseNetBackbone, stackwise_num_repeats=[1, 1], growth_rate=8),
    Tiny(
        models.DepthAnythingBackbone,
        image_encoder=Tiny(
            models.DINOV2Backbone,
            patch_size=4,
            position_embedding_shape=(IMAGE_SIZE, IMAGE_SIZE, 3),
        ),
        feature_keys=["stem", "stage1"],
        reassemble_factors=[2, 1],
        neck_hidden_dims=[CHANNELS, CHANNELS],
        fusion_hidden_dim=CHANNELS,
        head_hidden_dim=CHANNELS,
        head_in_index=-1,
    ),
    Tiny(
        models.EfficientNetBackbone,
        input_shape=(IMAGE_SIZE, IMAGE_SIZE, 3),
        num_features=WIDTH,
        **_stackwise(
            width_coefficients=[1.0],
            depth_coefficients=[1.0],
            kernel_sizes=[3],
            num_repeats=[1],
            input_filters=[CHANNELS],
            output_filters=[CHANNELS],
            expansion_ratios=[2],
            squeeze_and_excite_ratios=[0.25],
            strides=[1],
            block_types=["v1"],
        ),
    ),
    Tiny(
        models.MobileNetBackbone,
        output_num_filters=WIDTH,
        depthwise_filters=CHANNELS,
        depthwise_stride=1,
        depthwise_residual=False,
        last_layer_filter=WIDTH,
        **_stackwise(
            num_blocks=[1],
            expansion=[[WIDTH]],
            num_filters=[[CHANNELS]],
            kernel_size=[[3]],
            num_strides=[[2]],
            se_ratio=[[0.25]],
            activation=[["hard_swish"]],
            padding=[[1]],
        ),
    ),
    Tiny(
        models.MobileNetV5Backbone,
        num_features=WIDTH,
        msfa_output_resolution=4,
        **_stackwise(
            num_blocks=[2],
            block_types=[["uir", "mqa"]],
            num_filters=[[CHANNELS, CHANNELS]],
            strides=[[2, 1]],
            act_layers=[["gelu", "gelu"]],
            exp_ratios=[[2.0, 0.0]],
            se_ratios=[[0.0, 0.0]],
            dw_kernel_sizes=[[3, 0]],
            dw_start_kernel_sizes=[[0, 0]],
            dw_end_kernel_sizes=[[0, 0]],
            exp_kernel_sizes=[[0, 0]],
            pw_kernel_sizes=[[0, 0]],
            num_heads=[[0, 2]],
            key_dims=[[0, 8]],
            value_dims=[[0, 8]],
            kv_strides=[[0, 1]],
            use_cpe=[[False, False]],
        ),
    ),
    Tiny(
        models.RetinaNetBackbone,
        image_encoder=_resnet(stacks=2),
        min_level=2,
        max_level=3,
        use_p5=False,
    ),
    Tiny(
        models.SAMBackbone,
        image_encoder=_VIT_DET,
        prompt_encoder=Tiny(
            layers.SAMPromptEncoder,
            image_embedding_size=(IMAGE_SIZE // PATCH_SIZE,) * 2,
            input_image_size=(IMAGE_SIZE, IMAGE_SIZE),
        ),
        mask_decoder=Tiny(layers.SAMMaskDecoder, iou_head_depth=2, iou_head_hidden_dim=WIDTH),
    ),
    Tiny(models.SegFormerBackbone, image_encoder=_MIT, projection_filters=CHANNELS),
    Tiny(models.SwinTransformerBackbone, embed_dim=WIDTH, depths=[1], num_heads=[4], window_size=2),
    Tiny(models.VGGBackbone, **_stackwise(num_repeats=[2], num_filters=[CHANNELS])),
    Tiny(
        models.VideoPrismBackbone,
        num_frames=2,
        num_spatial_layers=1,
        num_temporal_layers=1,
        num_auxiliary_layers=0,
        num_text_layers=1,
    ),
    Tiny(
        models.XceptionBackbone,
        **_stackwise(conv_filters=[[CHANNELS], [WIDTH]], pooling=[False, False]),
    ),
]
