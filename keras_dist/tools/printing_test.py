"""What `summary` and `visualize` print."""

import re

import keras
import pytest

import keras_dist as kd
from integration_tests.parity import MLP_RULES, fsdp, mlp, normal, with_rules


def cells(text, key):
    (line,) = [line for line in text.splitlines() if line.startswith(f"{key} ")]
    return re.split(r"\s{2,}", line.strip())


@pytest.mark.versions
def test_summary(capsys):
    with with_rules(MLP_RULES).scope():
        kd.summary(mlp(), expand=True)
    text = capsys.readouterr().out
    assert cells(text, "mlp/d1/kernel")[1:] == [
        "(8, 16)",
        "(None, 'model')",
        ".*d1/kernel",
        "256 B",
    ]
    assert cells(text, "optimizer/mlp/d2/kernel/velocity")[2:] == [
        "('model', None)",
        "as its weight",
        "128 B",
    ]
    assert "Weights: 432 B per device, of 848 B (51%)" in text
    scalars = 8 if keras.backend.backend() == "jax" else 12
    assert f"Optimizer: {2 * 432 + scalars} B per device, of 1.7 KiB (51%)" in text
    assert "Largest replicated variables:\n  mlp/d2/bias  16 B" in text


@pytest.mark.versions
def test_summary_folds_slots_and_like_layers(capsys):
    with fsdp().scope():
        layers = [keras.layers.Dense(64, name=f"block_{index}") for index in range(12)]
        model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(8, name="head")])
        model.compile("adam", "mse")
    kd.summary(model)
    folded = capsys.readouterr().out
    row = cells(folded, "sequential/block_*/kernel")
    assert (row[1], *row[4:]) == ("12 x (64, 64)", "48.0 KiB", "96.0 KiB")
    assert len(folded.splitlines()) < 15
    kd.summary(model, expand=True)
    expanded = capsys.readouterr().out
    assert set(kd.get_variable_map(model)) <= set(expanded.split())
    totals = re.compile(r"^(?:Weights|Optimizer): .*", re.M)
    assert totals.findall(folded) == totals.findall(expanded) != []


@pytest.mark.versions
def test_summary_of_a_model_that_is_not_moved_yet(capsys):
    model = mlp()
    kd.summary(model)
    assert "not distributed" in capsys.readouterr().out
    with with_rules(MLP_RULES).scope():
        kd.summary(model)
    assert cells(capsys.readouterr().out, "mlp/d1/kernel")[2] == "(None, 'model')"
    assert kd.get_layout(model.weights[0]).device_mesh is None
    with pytest.raises(ValueError, match="no weights yet"):
        kd.summary(keras.Sequential([keras.layers.Dense(2)]))


@pytest.mark.versions
def test_names_and_rules_stay_text(capsys):
    with with_rules({"[bold]*/kernel": (None, "model")}).scope():
        layer = keras.layers.Dense(4, name="bold")
        layer.build((None, 4))
    kd.summary(layer)
    assert cells(capsys.readouterr().out, "bold/kernel")[3] == "[bold]*/kernel"


@pytest.mark.versions
def test_visualize(capsys, mesh):
    kd.visualize(kd.distribute_tensor(normal(4, 6), kd.TensorLayout(("model", "batch"), mesh)))
    text = capsys.readouterr().out
    assert re.search(r"\[0:2, 0:3\].*\[0:2, 3:6\].*\n.*cpu:0.*cpu:2", text)
    assert re.search(r"\[2:4, 0:3\].*\[2:4, 3:6\].*\n.*cpu:1.*cpu:3", text)
    kd.visualize(
        kd.distribute_tensor(normal(2, 2, 4), kd.TensorLayout((None, None, "batch"), mesh))
    )
    assert re.search(r"\[0:2, 0:2, 2:4\].*\n.*cpu:2 cpu:3", capsys.readouterr().out)
    kd.visualize(normal(3))
    assert "single device" in capsys.readouterr().out


@pytest.mark.versions
def test_visualize_in_a_notebook(monkeypatch, mesh):
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    with with_rules({}, mesh).scope():
        variable = keras.Variable("ones", (4,), layout=kd.TensorLayout(("model",), mesh))
    variable._path = "<script>"
    InteractiveShell.instance()
    with capture_output() as captured:
        kd.visualize(variable)
    html = "".join(output.data["text/html"] for output in captured.outputs)
    assert "cpu:1 cpu:3" in html
    assert "&lt;script&gt;" in html
