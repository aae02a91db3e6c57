"""The JSON format in which a `LayoutMap` is saved."""

import json
from collections.abc import Mapping

from keras_dist.core.mesh import Mesh
from keras_dist.core.spec import Spec, parse_spec, to_public, used_axes
from keras_dist.runtime.json_document import MAX_BYTES, Document
from keras_dist.sharding.rules import check_pattern

VERSION = 1


def write_rules(rules: Mapping[str, Spec], mesh: Mesh | None) -> bytes:
    lines = (f"\n    {json.dumps(key)}: {json.dumps(to_public(rules[key]))}" for key in rules)
    sizes = json.dumps(mesh.sizes if mesh else {})
    head = f'{{\n  "version": {VERSION},\n  "mesh": {sizes},\n  "rules": {{'
    text = head + ",".join(lines) + "\n  }\n}\n"
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"These {len(rules)} rules take {len(text)} bytes, and a layout file may have "
            f"{MAX_BYTES}. Merge rules with regular expressions."
        )
    return text.encode()


def read_rules(data: bytes, name: str, mesh: Mesh) -> dict[str, Spec]:
    document = Document(data, name)
    document.check_fields(VERSION, required=["rules"], optional=["mesh"])
    sizes, given = document.root.get("mesh", {}), document.root["rules"]
    if not isinstance(sizes, dict) or not all(type(n) is int and n > 0 for n in sizes.values()):
        raise document.error('"mesh" must give each axis a size, as in {"batch": 2}.', "mesh")
    if not isinstance(given, dict):
        raise document.error('"rules" must map patterns to layouts, in { and }.', "rules")
    rules = {}
    for pattern, entries in given.items():
        try:
            check_pattern(pattern)
            rules[pattern] = parse_spec(entries)
            mesh.check_axes(used_axes(rules[pattern]), f"The rule {pattern!r}")
        except (TypeError, ValueError) as error:
            raise document.error(str(error), "rules", pattern) from None
    return rules
