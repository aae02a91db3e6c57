"""The sizes that all tiny models share, and a constructor call that fills them in."""

import inspect

VOCABULARY_SIZE = 64
SEQUENCE_LENGTH = 8
IMAGE_SIZE = 16
PATCH_SIZE = 8
WIDTH = 32
CHANNELS = 16
DENOISING_STEPS = 2

# Each value, and the names under which constructors ask for it. Dropout keeps its default rate:
# a sharded step has to draw the same masks as one device.
_SHARED_VALUES = [
    (VOCABULARY_SIZE, "vocabulary_size vocab_size text_vocab_size"),
    (SEQUENCE_LENGTH, "max_sequence_length max_position_embeddings"),
    (WIDTH, "hidden_dim hidden_size embedding_dim encoder_hidden_dim decoder_hidden_dim"),
    (48, "intermediate_dim mlp_dim encoder_intermediate_dim decoder_intermediate_dim"),
    (16, "moe_intermediate_dim shared_expert_intermediate_dim shared_expert_intermediate_size"),
    (1, "num_layers encoder_num_layers decoder_num_layers num_decoder_layers"),
    (4, "num_heads num_query_heads num_attention_heads encoder_num_heads decoder_num_heads"),
    (4, "encoder_num_attention_heads decoder_num_attention_heads"),
    (2, "num_key_value_heads encoder_num_key_value_heads decoder_num_key_value_heads"),
    (8, "head_dim head_size encoder_head_dim decoder_head_dim"),
    (4, "num_experts"),
    (2, "top_k"),
    (IMAGE_SIZE, "image_size"),
    ((IMAGE_SIZE, IMAGE_SIZE, 3), "image_shape"),
    (PATCH_SIZE, "patch_size"),
]
_SHARED_ARGUMENTS = {name: value for value, names in _SHARED_VALUES for name in names.split()}


class Tiny:
    """A constructor call, put off until `build`.

    An argument may be another `Tiny`. `adjust`, if given, is called with what was built.
    """

    def __init__(self, constructor, *, adjust=None, **arguments):
        self.constructor = constructor
        self.adjust = adjust
        self.arguments = arguments

    def build(self, text_only=False, **overrides):
        """Overrides that the constructor does not take are left out."""
        accepted = inspect.signature(self.constructor.__init__).parameters
        arguments = {name: value for name, value in _SHARED_ARGUMENTS.items() if name in accepted}
        for name, value in self.arguments.items():
            arguments[name] = value.build() if isinstance(value, Tiny) else value
        arguments |= {name: value for name, value in overrides.items() if name in accepted}
        if text_only and "vision_encoder" in arguments:
            arguments["vision_encoder"] = None
        built = self.constructor(**arguments)
        if self.adjust:
            self.adjust(built)
        return built
