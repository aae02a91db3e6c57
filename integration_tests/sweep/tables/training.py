"""Cases for losses, metrics and optimizers."""

import keras
import numpy as np

from integration_tests.sweep.arrays import (
    FRACTIONS,
    IDS,
    POSITIVE,
    X,
    Y,
    booleans,
    integers,
    normal,
    one_hot,
    probabilities,
    uniform,
)
from integration_tests.sweep.cases import New, call, loss, metric, optimizer
from integration_tests.sweep.tables.nn_ops import CTC_LABELS

REGRESSION = (X, Y)
NON_NEGATIVE = (POSITIVE, FRACTIONS)
BINARY = (booleans(seed=1).astype("float32"), FRACTIONS)
CATEGORICAL = (one_hot(seed=1), probabilities())
SPARSE = (IDS, probabilities())
TABULAR = (one_hot((12, 4), seed=1), probabilities((12, 4)))
EMBEDDINGS = normal((12, 8)) / np.linalg.norm(normal((12, 8)), axis=-1, keepdims=True)
SAMPLE_WEIGHT = uniform(0.5, 2, (4, 6))

# The class, its function, and their labels and predictions.
LOSSES = (
    ("BinaryCrossentropy", "binary_crossentropy", BINARY),
    ("BinaryFocalCrossentropy", "binary_focal_crossentropy", BINARY),
    ("CategoricalCrossentropy", "categorical_crossentropy", CATEGORICAL),
    ("CategoricalFocalCrossentropy", "categorical_focal_crossentropy", CATEGORICAL),
    ("CategoricalHinge", "categorical_hinge", CATEGORICAL),
    ("Circle", "circle", (integers(0, 3, (12,)), EMBEDDINGS)),
    ("CosineSimilarity", "cosine_similarity", REGRESSION),
    ("CTC", "ctc", (CTC_LABELS, X)),
    ("Dice", "dice", BINARY),
    ("Hinge", "hinge", BINARY),
    ("Huber", "huber", REGRESSION),
    ("KLDivergence", "kl_divergence", (probabilities(seed=1), probabilities())),
    ("LogCosh", "log_cosh", REGRESSION),
    ("MeanAbsoluteError", "mean_absolute_error", REGRESSION),
    ("MeanAbsolutePercentageError", "mean_absolute_percentage_error", NON_NEGATIVE),
    ("MeanSquaredError", "mean_squared_error", REGRESSION),
    ("MeanSquaredLogarithmicError", "mean_squared_logarithmic_error", NON_NEGATIVE),
    ("Poisson", "poisson", NON_NEGATIVE),
    ("SparseCategoricalCrossentropy", "sparse_categorical_crossentropy", SPARSE),
    ("SparseCategoricalFocalCrossentropy", "sparse_categorical_focal_crossentropy", SPARSE),
    ("SquaredHinge", "squared_hinge", BINARY),
    ("Tversky", "tversky", BINARY),
)
# Classes, their inputs, and the arguments of their constructors.
METRICS = (
    ("Mean Sum", (X,), {}),
    ("Mean Sum", (X, POSITIVE), {}),
    ("Accuracy", (IDS, integers(0, 8, (4, 6), seed=1)), {}),
    (
        (
            "ConcordanceCorrelation CosineSimilarity LogCoshError MeanAbsoluteError "
            "MeanSquaredError "
            "PearsonCorrelation RootMeanSquaredError"
        ),
        REGRESSION,
        {},
    ),
    ("MeanMetricWrapper", (*REGRESSION, SAMPLE_WEIGHT), {"fn": keras.losses.huber}),
    ("MeanAbsolutePercentageError MeanSquaredLogarithmicError Poisson", NON_NEGATIVE, {}),
    (
        (
            "AUC BinaryAccuracy BinaryCrossentropy BinaryIoU FalseNegatives FalsePositives Hinge "
            "Precision Recall SquaredHinge TrueNegatives TruePositives"
        ),
        BINARY,
        {},
    ),
    ("AUC Precision", (*BINARY, POSITIVE), {}),
    ("AUC", TABULAR, {"multi_label": True, "num_labels": 4, "curve": "PR"}),
    ("Precision Recall", TABULAR, {"top_k": 2}),
    ("PrecisionAtRecall", BINARY, {"recall": 0.5}),
    ("RecallAtPrecision", BINARY, {"precision": 0.4}),
    ("SensitivityAtSpecificity", BINARY, {"specificity": 0.5}),
    ("SpecificityAtSensitivity", BINARY, {"sensitivity": 0.5}),
    (
        (
            "CategoricalAccuracy CategoricalCrossentropy CategoricalHinge KLDivergence "
            "TopKCategoricalAccuracy"
        ),
        CATEGORICAL,
        {},
    ),
    (
        "SparseCategoricalAccuracy SparseCategoricalCrossentropy SparseTopKCategoricalAccuracy",
        (*SPARSE, SAMPLE_WEIGHT),
        {},
    ),
    ("F1Score FBetaScore R2Score", TABULAR, {"builds_lazily": True}),
    ("IoU", SPARSE, {"num_classes": 8, "target_class_ids": [1, 4, 5], "sparse_y_pred": False}),
    ("MeanIoU", SPARSE, {"num_classes": 8, "sparse_y_pred": False}),
    ("OneHotIoU", CATEGORICAL, {"num_classes": 8, "target_class_ids": [1, 4, 5]}),
    ("OneHotMeanIoU", CATEGORICAL, {"num_classes": 8}),
)
METRIC_FUNCTIONS = {
    "binary_accuracy": BINARY,
    "categorical_accuracy": CATEGORICAL,
    "concordance_correlation": REGRESSION,
    "pearson_correlation": REGRESSION,
    "sparse_categorical_accuracy": SPARSE,
    "sparse_top_k_categorical_accuracy": SPARSE,
    "top_k_categorical_accuracy": CATEGORICAL,
}
OPTIMIZERS = (
    "Adafactor Adagrad Adam Adamax AdamW Ftrl Lamb Lion Muon Nadam RMSprop ScheduleFreeAdamW SGD"
)
# Large enough that three steps move the weights by far more than the tolerance.
RATE = {"learning_rate": 0.02}


def cases():
    yield from _losses()
    for names, inputs, config in METRICS:
        for name in names.split():
            yield metric(name, *inputs, **config)
    for name, inputs in METRIC_FUNCTIONS.items():
        yield call(f"metrics.{name}", *inputs)
    yield from _optimizers()


def _losses():
    for class_name, function_name, inputs in LOSSES:
        yield loss(class_name, *inputs)
        yield call(f"losses.{function_name}", *inputs)
    classified = (integers(0, 4, (12,)), TABULAR[1])
    yield loss("CategoricalGeneralizedCrossEntropy", *classified)
    yield call("losses.categorical_generalized_cross_entropy", *classified, 0.5)
    for reduction in ("mean_with_sample_weight", "none", "sum", "sum_over_batch_size"):
        yield loss("MeanSquaredError", X, Y, SAMPLE_WEIGHT, reduction=reduction)
    yield loss("BinaryCrossentropy", BINARY[0], X, from_logits=True, label_smoothing=0.1)
    yield loss("CategoricalCrossentropy", one_hot(), X, from_logits=True, label_smoothing=0.1)
    yield loss("SparseCategoricalCrossentropy", IDS, X, from_logits=True, ignore_class=3)


def _optimizers():
    for name in OPTIMIZERS.split():
        yield optimizer(name, **RATE)
    yield optimizer("Adadelta", learning_rate=1.0)
    yield optimizer("Adam", **RATE, amsgrad=True, global_clipnorm=0.1)
    yield optimizer("Adam", **RATE, gradient_accumulation_steps=2)
    yield optimizer("RMSprop", **RATE, centered=True, momentum=0.5, clipvalue=0.02)
    yield optimizer("SGD", **RATE, momentum=0.9, nesterov=True, clipnorm=0.1, use_ema=True)
    yield optimizer("SGD", learning_rate=New("optimizers.schedules.CosineDecay", 0.1, 4))
    adam, sgd = New("optimizers.Adam", **RATE), New("optimizers.SGD", **RATE)
    yield optimizer("LossScaleOptimizer", inner_optimizer=adam, dynamic_growth_steps=2)
    for subject, pattern in (("MultiOptimizer", ".*hidden.*"), ("OptimizerMap", ".*kernel")):
        optimizer_map = New("optimizers.OptimizerMap", sgd, {pattern: adam})
        yield optimizer("MultiOptimizer", subject=subject, optimizer_map=optimizer_map)
