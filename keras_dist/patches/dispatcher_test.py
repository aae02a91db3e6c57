import contextlib
import inspect
import re
import sys
import types

import keras
import numpy as np
import pytest

import keras_dist as kd
from integration_tests.parity import run_python
from keras_dist.compat.patch import Patch, unwrapped
from keras_dist.patches import dispatcher, table


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "library", module := types.ModuleType("library"))
    kd.DataParallel()
    return module


def test_order_of_the_interceptors():
    def order(owner, name):
        rows = dispatcher.chains[owner, name].rows
        return [
            f"{inspect.getmodule(x.interceptor).__name__[11:]}.{x.interceptor.__name__}"
            for x in rows
        ]

    kd.DataParallel()
    assert order(keras.Layer, "__call__") == [
        "ops.manual.interception.layer_call",
        "adapters.experts.blocks.call_bank",
        "training.layer_calls.call_layer",
    ]
    assert order(keras.Operation, "__call__") == [
        "training.pipeline.call_with_stages",
        "adapters.heads.note_logits",
        "training.remat.transform.call_block",
        "adapters.packed.keep_documents_apart",
        "adapters.experts.blocks.call_block",
        "training.generation.shard_cache",
        "adapters.attention.layer_call",
        "training.layer_calls.lay_out_outputs",
    ]
    assert order(keras.Layer, "stateless_call") == [
        "ops.manual.interception.keep_locals_in",
        "training.layer_calls.stateless_call",
        "training.pipeline.call_with_stages",
    ]
    assert order(keras.Model, "export") == [
        "checkpoint.saving.export",
        "training.entry_points.for_export",
    ]


def test_rows_run_in_the_tables_order_whenever_they_became_due(library):
    def row(name, **options):
        return Patch("library:run", lambda call, x: [name, *call(x)], "Marks it.", **options)

    library.run = stock = lambda x: [x]
    is_due = []
    rows = [row("a"), row("b", when=lambda: is_due), row("c", applies=lambda x: x > 0)]
    dispatcher.install(rows)
    assert (library.run(0), library.run(1)) == (["a", 0], ["a", "c", 1])
    is_due.append(True)
    dispatcher.install(rows)
    assert library.run(1) == ["a", "b", "c", 1]
    assert library.run.__wrapped__ is stock


@pytest.mark.versions
def test_each_target_is_wrapped_once_and_a_stock_layer_pays_few_frames():
    def depth():
        depths = []
        layer = keras.layers.Dense(
            2, activation=lambda x: depths.append(len(inspect.stack(0))) or x
        )
        layer.build((1, 2))
        layer(np.ones((1, 2)))
        return depths[0]

    kd.DataParallel()
    for owner, name in dispatcher.chains:
        inner = unwrapped(getattr(owner, name, None))
        assert unwrapped(inner) is inner, name
    patched = depth()
    dispatcher.uninstall()
    assert 0 < patched - depth() <= 6


@pytest.mark.versions
def test_every_private_function_has_its_signature_checked():
    for row in (row for row in table.PATCHES if not callable(row.targets) and row.action != "add"):
        targets = [row.targets] if isinstance(row.targets, str) else row.targets
        for target, (owner, name) in zip(targets, dispatcher.places_of(row), strict=True):
            is_private = re.search(r"\._?src\b|\.python\.|[.:]_[a-z]", target)
            is_python = inspect.isfunction(inspect.unwrap(getattr(owner, name)))
            assert "(" in target or not (is_private and is_python), target


def test_changed_signature_is_refused_and_a_new_argument_gets_through(library, caplog):
    def row(**options):
        return Patch("library:_add(x, y)", lambda call, x, y: -call(x, y), "Negates.", **options)

    library._add = stock = lambda y, x: x + y
    with pytest.raises(ImportError, match=r"library._add\(x, y\), which this version"):
        dispatcher.install([row()])
    dispatcher.install([row(optional=10)])
    assert library._add is stock
    library._add = lambda x, y, z=0: x + y + z
    dispatcher.install([row()])
    assert (library._add(1, y=2), caplog.text) == (-3, "")
    assert library._add(1, 2, 4) == library._add(1, 2, z=4) == 7
    assert "an unknown argument" in caplog.text


def test_missing_target_is_refused_and_leaves_everything_untouched():
    script = """
        import inspect
        import keras, keras_dist as kd
        from keras_dist.patches import dispatcher, table

        rows = [row for row in table.PATCHES if row.when()]
        everywhere = [place for row in rows for place in dispatcher.places_of(row)]
        required = [row for row in rows if row.action != "add" and row.optional is None]
        needed = [place for row in required for place in dispatcher.places_of(row)]

        def state():
            return [vars(owner).get(name) for owner, name in everywhere]

        stock, refusals = state(), set()
        for owner, name in set(needed):
            bases = inspect.getmro(owner) if inspect.isclass(owner) else [owner]
            held = {base: vars(base)[name] for base in bases if name in vars(base)}
            if {object, type} & set(held):
                continue  # No version can lack `__init__`.
            for base in held:
                delattr(base, name)
            try:
                table.install()
            except ImportError as error:
                refusals.add(str(error))
            else:
                assert hasattr(owner, name), name  # A class can always be called.
                dispatcher.uninstall()
            for base, value in held.items():
                setattr(base, name, value)
            assert state() == stock, name
        kd.DataParallel()
        assert state() != stock
        dispatcher.uninstall()
        assert state() == stock and all(row.reason for row in table.PATCHES)
        print(len(refusals), len(set(needed)), *refusals)
    """
    printed = run_python(script)
    refused, targets = map(int, printed.split()[:2])
    assert refused > 0.85 * targets > 70
    assert re.search(r"Model.export[^:]*supports Keras 3\.15 and 3\.16", printed)


def test_workaround_steps_aside_when_its_target_has_changed(caplog, library):
    owner = library
    vars(owner).update(size=len, table={}, broken=lambda: [][0])

    def row(target, wrapper, **options):
        targets = target if ":" in target else lambda: [(owner, target)]
        return Patch(targets, wrapper, f"Mends {target}.", optional=10, **options)

    rows = [
        row("size", lambda original, devices: -original(devices.flat)),
        row("table", lambda table: table["gone"], action="replace"),
        row("broken", lambda original: original()),
        row("keras:no_such_name", print),
    ]
    with caplog.at_level(10, "keras_dist"):
        dispatcher.install(rows)
        assert (owner.size(np.ones((2, 3))), owner.size([1, 2]), owner.table) == (-6, 2, {})
        with pytest.raises(IndexError):
            owner.broken()
    assert set(re.findall(r"Mends (\S+)\.", caplog.text)) == {"size", "table", "keras:no_such_name"}


def refused_calls(wrapper, target):
    """By keyword: all that the target names, and the wrapper's own names if it takes any."""
    given = list(target.parameters.values())
    places = [p.name for p in given if p.kind == p.POSITIONAL_ONLY or p.name == "self"]
    names = {p.name for p in given if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    names -= set(places)
    takes_any = any(p.kind == p.VAR_KEYWORD for p in given)
    extra = inspect.signature(wrapper).parameters.keys() if takes_any else ()
    try:
        inspect.signature(wrapper).bind_partial(None, *places, **dict.fromkeys({*names, *extra}))
    except TypeError as error:
        yield f"{wrapper.__module__}.{wrapper.__name__}: {error}"


@pytest.mark.versions
def test_no_wrapper_has_a_parameter_that_clashes():
    kd.DataParallel()
    refused = set()
    for row in (row for row in table.PATCHES if row.action == "wrap" and row.optional is None):
        for owner, name in dispatcher.places_of(row):
            with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
                target = inspect.signature(unwrapped(getattr(owner, name)))
                refused.update(refused_calls(row.interceptor, target))
    assert not refused


def test_layer_takes_keywords_that_our_wrappers_use():
    class Shifted(keras.layers.Layer):
        def call(self, x, layer=0, original=0, operation=0, model=0, policy=0, function=0):
            return x + layer + original + operation + model + policy + function

    keywords = dict.fromkeys(["layer", "original", "operation", "model", "policy", "function"], 1)
    distribution, x = kd.DataParallel(), np.zeros((8, 2), "float32")
    for scope in (contextlib.nullcontext(), distribution.scope()):
        with scope:
            model = keras.Model(given := keras.Input((2,)), Shifted()(given, **keywords))
            model.compile("sgd", "mse")
            assert model.evaluate(x, x, verbose=0) == 36
    assert keras.DTypePolicy("float32").convert_input(x=x, autocast=True, dtype="float32").shape
