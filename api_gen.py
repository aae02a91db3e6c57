"""Writes `keras_dist/__init__.pyi`, the public namespace, from the `@export` marks in the source.

With `--check`, it changes nothing and fails if that file is stale.
"""

import argparse
import ast
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent / "keras_dist"
STUB = PACKAGE / "__init__.pyi"


def exported_names(path: Path) -> list[str]:
    return [
        node.name
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
        and any(ast.unparse(decorator) == "export" for decorator in node.decorator_list)
    ]


def stub_text() -> str:
    lines = ["# Written by api_gen.py from the @export marks in the source. Do not edit.", ""]
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        if not module.endswith("_test"):
            lines += [f"from .{module} import {name} as {name}" for name in exported_names(path)]
    return "\n".join([*lines, "", "__version__: str", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the namespace is stale")
    if not parser.parse_args().check:
        STUB.write_text(stub_text(), encoding="utf-8")
    elif not STUB.exists() or STUB.read_text(encoding="utf-8") != stub_text():
        sys.exit(f"{STUB.name} is stale. Run: python api_gen.py")


if __name__ == "__main__":
    main()
