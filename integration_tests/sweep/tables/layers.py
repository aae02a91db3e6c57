"""Cases for the layers that models are made of."""

import functools
import tempfile

import keras
from keras import ops

from integration_tests.sweep.arrays import IDS, MASK, MATRIX, SPATIAL, X, Y, normal, weight
from integration_tests.sweep.cases import New, call, layer

MASKED = {"mask": MASK}
INFERENCE = {"training": False}
STATE = normal((4, 10))


def cases():
    yield from _core()
    yield from _spatial()
    yield from _normalization_and_noise()
    yield from _merging()
    yield from _attention()
    yield from _recurrent()


def _core():
    for name in ("ELU", "Flatten", "Identity", "LeakyReLU", "PReLU", "ReLU", "Softmax"):
        yield layer(name, X)
    yield layer("Activation", X, activation="gelu")
    yield layer("ActivityRegularization", X, l1=0.1, l2=0.2)
    yield layer("Dense", MATRIX, units=10, activation="relu")
    yield layer("Dense", X, units=10, kernel_regularizer="l2")
    yield layer("Dense", X, units=10, lora_rank=2)
    yield layer("EinsumDense", X, equation="abc,cde->abde", output_shape=(6, 2, 10), bias_axes="de")
    yield layer("Embedding", IDS, input_dim=10, output_dim=8)
    yield layer("Embedding", IDS, input_dim=10, output_dim=7, mask_zero=True)
    yield layer("JaxLayer", X, call_fn=_jax_dense, params={"kernel": weight(8, 10)})
    yield layer("Lambda", X, function=ops.square)
    yield layer("Masking", X * MASK[..., None])
    yield layer("Permute", X, dims=(2, 1))
    yield layer("RepeatVector", MATRIX, n=8)
    yield layer("Reshape", X, target_shape=(12, -1))
    yield layer("ReversibleEmbedding", IDS, input_dim=10, output_dim=8)
    yield layer("ReversibleEmbedding", X, input_dim=10, output_dim=8, call_with={"reverse": True})
    yield layer("Softmax", X, axis=1, call_with={"mask": MASK[..., None]})
    yield layer("TernaryDense", X, units=10)
    # Its weights belong to the loaded SavedModel, so only its input is sharded.
    yield layer("TFSMLayer", X, filepath=_SavedDense(), owns_weights=False)
    yield layer("TimeDistributed", X, layer=New("layers.Dense", 10))


def _jax_dense(params, inputs):
    return inputs @ params["kernel"]


class _SavedDense(New):
    """The path of a SavedModel, exported when a case first asks for it."""

    def __init__(self):
        super().__init__("SavedDense")

    @functools.cached_property
    def _directory(self):
        directory = tempfile.TemporaryDirectory()
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Dense(10)])
        model.export(directory.name, verbose=False)
        return directory

    def __call__(self):
        return self._directory.name


def _spatial():
    for rank, x in SPATIAL.items():
        for kind in ("Average", "Max"):
            yield layer(f"Adaptive{kind}Pooling{rank}D", x, output_size=2)
            yield layer(f"Global{kind}Pooling{rank}D", x)
            yield layer(f"{kind}Pooling{rank}D", x, pool_size=3, strides=2, padding="same")
        yield layer(f"Conv{rank}D", x, filters=12, kernel_size=3, padding="same")
        yield layer(f"Conv{rank}D", x, filters=12, kernel_size=2, strides=2, groups=2)
        yield layer(f"Conv{rank}DTranspose", x, filters=12, kernel_size=3, strides=2)
        yield layer(f"Cropping{rank}D", x, cropping=1)
        yield layer(f"SpatialDropout{rank}D", x, rate=0.4)
        yield layer(f"UpSampling{rank}D", x)
        yield layer(f"ZeroPadding{rank}D", x)
        if rank < 3:
            yield layer(f"DepthwiseConv{rank}D", x, kernel_size=3, depth_multiplier=2)
            yield layer(f"DepthwiseConv{rank}D", x, kernel_size=3, strides=2, padding="same")
            yield layer(f"SeparableConv{rank}D", x, filters=12, kernel_size=3)
    yield layer("Conv1D", X, filters=12, kernel_size=3, padding="causal", dilation_rate=2)
    yield layer("GlobalAveragePooling1D", X, call_with=MASKED)
    yield layer("UpSampling2D", SPATIAL[2], interpolation="bilinear")


def _normalization_and_noise():
    for kind in ("Batch", "Layer", "RMS", "Unit"):
        yield layer(f"{kind}Normalization", X)
    for kind in ("Batch", "Layer", "Unit"):
        yield layer(f"{kind}Normalization", X, axis=1)
    yield layer("RMSNormalization", X, axis=[1, 2])
    yield layer("BatchNormalization", SPATIAL[2], momentum=0.5)
    yield layer("BatchNormalization", X, momentum=0.5, call_with=MASKED)
    yield layer("BatchNormalization", X, call_with=INFERENCE)
    yield layer("GroupNormalization", SPATIAL[2], groups=4)
    yield layer("GroupNormalization", X, groups=1)
    yield layer("SpectralNormalization", X, layer=New("layers.Dense", 10))
    for name in ("AlphaDropout", "Dropout", "GaussianDropout"):
        yield layer(name, X, rate=0.4)
    yield layer("Dropout", X, rate=0.4, noise_shape=(None, 1, 8))
    yield layer("GaussianNoise", X, stddev=0.5)


def _merging():
    for name in ("Add", "Average", "Concatenate", "Maximum", "Minimum", "Multiply", "Subtract"):
        yield layer(name, [X, Y])
        yield call(f"layers.{name.lower()}", [X, Y])
    yield layer("Concatenate", [X, Y], axis=0)
    yield layer("Concatenate", [X, Y], axis=1)
    yield layer("Dot", [X, Y], axes=1)
    yield layer("Dot", [X, Y], axes=2, normalize=True)
    yield call("layers.dot", [X, Y], axes=2)


def _attention():
    memory = normal((4, 10, 8))
    causal = {"use_causal_mask": True}
    for name in ("AdditiveAttention", "Attention"):
        yield layer(name, [X, memory], use_scale=True)
        yield layer(name, [X, Y], dropout=0.3, call_with={"mask": [MASK, MASK], **causal})
    for name, heads in (
        ("MultiHeadAttention", {"num_heads": 2, "key_dim": 12}),
        ("GroupQueryAttention", {"head_dim": 12, "num_query_heads": 4, "num_key_value_heads": 2}),
    ):
        yield layer(name, X, memory, **heads, call_with={"return_attention_scores": True})
        yield layer(name, X, Y, **heads, call_with={"value_mask": MASK, **causal})
        yield layer(name, X, Y, **heads, dropout=0.3)


def _recurrent():
    dropout = {"dropout": 0.3, "recurrent_dropout": 0.3}
    everything = {"return_sequences": True, "return_state": True}
    for name, states in (("GRU", [STATE]), ("LSTM", [STATE, -STATE]), ("SimpleRNN", [STATE])):
        yield layer(name, X, units=10)
        yield layer(name, X, units=10, **everything, call_with={**MASKED, "initial_state": states})
        yield layer(name, X, units=10, go_backwards=True, **dropout, call_with=MASKED)
        yield layer(f"{name}Cell", MATRIX, states, units=10)
    yield layer("GRU", X, units=10, reset_after=False, unroll=True)
    yield layer("LSTM", X, units=10, stateful=True)
    yield layer("Bidirectional", X, layer=New("layers.LSTM", 10, **everything), call_with=MASKED)
    cells = [New("layers.GRUCell", 10), New("layers.SimpleRNNCell", 10)]
    yield layer("RNN", X, cell=cells, return_sequences=True)
    yield layer("StackedRNNCells", MATRIX, [STATE, -STATE], cells=cells)
    for rank in SPATIAL:
        yield layer(f"ConvLSTM{rank}D", normal((4, 3, *(6,) * rank, 2)), filters=4, kernel_size=3)
