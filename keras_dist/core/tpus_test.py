import pytest

from keras_dist.core.tpus import parse_topology


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("v4-8", (2, 2, 1)),
        ("v4-32", (2, 2, 4)),
        ("v5p-128", (4, 4, 4)),
        ("v5p-2048", (8, 8, 16)),
        ("v5e-8", (2, 4)),
        ("v5litepod-256", (16, 16)),
        ("v6e-16", (4, 4)),
        ("V4:4x4x12", (4, 4, 12)),
    ],
)
def test_names(name, sizes):
    assert parse_topology(name).sizes == sizes


@pytest.mark.parametrize("name", ["v3-8", "v4-6", "v5e:2x2x2", "v4:0x2x2", "", None, 8])
def test_bad_names(name):
    with pytest.raises(ValueError, match=repr(name)):
        parse_topology(name)
