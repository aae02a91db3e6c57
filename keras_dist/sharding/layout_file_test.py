import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_dist.core.mesh import Mesh
from keras_dist.runtime.atomic_write import replacing
from keras_dist.runtime.json_document import MAX_BYTES
from keras_dist.sharding.layout_file import read_rules, write_rules

MESH = Mesh((2, 2), ("batch", "modèle"), (0, 1, 2, 3))
RULES = {'a"/k\\.[}]é': ((), ("batch", "modèle")), "b": (("modèle",),)}
VERSION_1 = (
    '{"rules": {"b": ["modèle"],\n "a\\"/k\\\\.[}]é": [null, ["batch", "modèle"]]},\n"version": 1}'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_edited_file_reads_the_same(encoding):
    for text in (VERSION_1, write_rules(RULES, MESH).decode()):
        assert read_rules(text.replace("\n", "\r\n").encode(encoding), "f", MESH) == RULES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 1,\n "rules": {"a": [null}}', "line 2, column 22: this is not JSON"),
        (
            '{"version": 1, "rules": {"a": [],\n  "\\u0061": []}}',
            "line 2, column 3: the key 'a' is rep",
        ),
        ('{"version": 1, "rules": {},\n"rule": 1}', "line 2, column 1: 'rule' is an unknown field"),
        ('{"version": 1, "rules": {\n"a": ["x"]}}', "line 2, column 1: .*axis 'x'.*batch"),
        ('{"version": 1, "rules": {\n"(": []}}', "line 2, .*not a regular expression"),
        ('{"version": 1, "rules": {"a": "batch"}}', "one entry per dimension"),
        ('{"version": 2, "new": 1}', "column 2: version 2 is newer"),
        ('{"version": true, "rules": {}}', "positive integer"),
        ('{"version": 1}', "'rules' is missing"),
        ("[" * 100000, "nesting is limited to 16"),
        (" " * (MAX_BYTES + 1), "limit of 8 MiB"),
        ("[]", "one JSON object"),
        ("", "not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_fault_is_named_with_its_place(text, message):
    with pytest.raises(ValueError, match=f"In 'plan.json'.*{message}"):
        read_rules(text.encode(), "plan.json", MESH)


@given(st.integers(0, 100), st.binary(max_size=3))
def test_damage_gives_rules_or_a_message(position, junk):
    data = write_rules(RULES, MESH)
    try:
        assert len(read_rules(data[:position] + junk + data[position + 1 :], "f", MESH)) == 2
    except ValueError as error:
        assert str(error).startswith("In 'f'")


def test_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "plan.json").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as staged:
        staged.write_text("ne")
        raise OSError("The disk is full.")
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["plan.json"]
