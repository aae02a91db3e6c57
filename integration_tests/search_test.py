"""`search`, against dry runs and real steps."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_dist as kd
from integration_tests import context_test, experts_test
from integration_tests.parity import assert_fits_alike, mlp, rows, twins
from keras_dist.planner.estimates import Estimator
from keras_dist.sharding.device_mesh import resolve_devices
from keras_dist.tools.probe import read_workload

pytestmark = pytest.mark.filterwarnings("error::keras_dist.LayoutWarning")
FOUR = kd.list_devices()[:4]
X = np.ones((8, 256), "float32")
STATE = 3 * 4 * 4 * 256 * 256


def wide():
    model = keras.Sequential([keras.Input((256,)), *(layers.Dense(256) for _ in range(4))])
    model.compile("adam", "mse")
    return model


def test_pasted_lines_train_as_one_device(capsys):
    ways = kd.search(mlp, *rows(16), devices=kd.list_devices()[2:6])
    best, printed = ways[0], capsys.readouterr().out
    assert best.fits and best.peak_bytes == best.report.peak_bytes
    assert [way.step_seconds for way in ways] == sorted(way.step_seconds for way in ways)
    assert best.code in printed and "largest batch" in printed and "Limited by" in printed
    for way in ways:
        names = {}
        exec(way.code, names)
        assert keras.distribution.distribution() is names["distribution"]
        assert names["distribution"].roles == way.distribution.roles
    keras.distribution.set_distribution(None)
    assert_fits_alike(*twins(mlp, best.distribution), *rows(16), batch_size=16)


def test_head_is_no_part_of_what_remat_computes_again():
    text, devices = context_test.text(4, 64), resolve_devices(FOUR)
    job = read_workload(lambda: context_test.transformer(8192, 2), lambda _: text, devices, "train")
    assert 0 < job.demands.repeated_flops < 0.05 * job.demands.flops  # With the head, a third.


def test_recurrent_model_gets_no_context_axis():
    def build():
        model = keras.Sequential([keras.Input((12, 5)), layers.SimpleRNN(8), layers.Dense(2)])
        model.compile("sgd", "mse")
        return model

    ways = kd.search(build, np.ones((2, 12, 5)), np.ones((2, 2)), devices=FOUR, verbose=False)
    assert ways[0].report.fits and all(way.arrangement.sizes.context == 1 for way in ways)


def test_limit_makes_it_shard():
    ways = kd.search(wide, X, X, devices=FOUR, memory_limit=STATE, verbose=False)
    assert ways[0].report.fits and ways[0].report.optimizer_bytes < STATE / 2
    assert ways[0].distribution.memory_limit == STATE and ways[0].largest_batch >= 8
    assert not any(way.fits for way in ways if isinstance(way.distribution, kd.DataParallel))


def test_winner_that_does_not_fit_gives_way_to_the_next(monkeypatch):
    monkeypatch.setattr(Estimator, "peak_bytes", lambda self, rows: rows)

    def estimate(self, original=Estimator.estimate):
        return original(self)._replace(seconds=1 / self._sizes.data)

    monkeypatch.setattr(Estimator, "estimate", estimate)
    ways = kd.search(wide, X, X, devices=FOUR, memory_limit=STATE, verbose=False)
    (plain,) = {way.fits for way in ways if way.report and way.arrangement.sizes.data == 4}
    assert ways[0].report.fits and not plain


def test_when_nothing_fits_it_says_how_many_devices_would():
    options = {"memory_limit": int(STATE * 0.45), "verbose": False}
    ways = kd.search(wide, X, X, devices=FOUR[:2], **options)
    assert not any(way.fits for way in ways) and not ways[0].report.fits
    assert f"About {ways.devices_needed} devices would" in str(ways) and ways.devices_needed <= 8
    assert kd.search(wide, X, X, devices=kd.list_devices()[: ways.devices_needed], **options)[
        0
    ].fits


def test_microbatches_are_offered_only_when_nothing_else_fits():
    def narrow():
        layers = [keras.layers.Dense(2048, "tanh"), keras.layers.Dense(4)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("sgd", "mse")
        return model

    def best(**options):
        x = np.zeros((2048, 4), "float32")
        return kd.search(narrow, x, x, devices=FOUR[:1], verbose=False, **options)[0]

    roomy = best()
    tight = best(memory_limit=roomy.peak_bytes // 2)
    assert roomy.distribution.microbatches == 1 and "microbatches" not in roomy.code
    assert tight.report.fits and f"microbatches={tight.distribution.microbatches}" in tight.code
    assert not best(memory_limit=roomy.peak_bytes // 2, microbatches=1).fits


def test_one_sequence_is_split_by_context(short_is_long):
    ways = kd.search(context_test.transformer, *context_test.text(1, 64), devices=FOUR)
    assert ways[0].report.fits and {way.distribution.roles.batch_shards for way in ways} == {1}
    assert {way.arrangement.sizes.context for way in ways} >= {2, 4}


def test_expert_axis_is_tried_where_it_divides():
    def build():
        return experts_test.mixture(experts=6)

    ways = kd.search(build, *experts_test.text(4, 8), devices=FOUR, verbose=False)
    assert {way.arrangement.sizes.expert for way in ways} == {1, 2}


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (None, {}, "build_model must be a function"),
        (mlp, {"memory_limit": "lots"}, "memory_limit must be"),
        (mlp, {"devices": "cpu:0"}, "devices must be a list"),
        (mlp, {"devices": []}, "device"),
        (keras.Sequential, {}, "must compile the model"),
    ],
)
def test_bad_arguments_are_refused(build, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kd.search(build, *rows(8), **{"devices": FOUR, **options})
