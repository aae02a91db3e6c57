"""Writes the public namespace and the manual's API reference from the source's export marks.

With `--check`, it changes nothing and fails if one of those files is stale.
"""

import argparse
import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent / "keras_dist"
HEADER = "# Written by api_gen.py from the export marks in the source. Do not edit.\n\n"


def exports(path: Path) -> Iterator[tuple[str, str]]:
    """Each marked name, after its namespace."""
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            for decorator in node.decorator_list:
                if mark := re.fullmatch(r"export(?:_in\('(\w+)'\))?", ast.unparse(decorator)):
                    yield mark[1] or "", node.name


def files() -> dict[Path, str]:
    imports, entries = defaultdict(list), {}
    for path in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for namespace, name in () if module.endswith("_test") else exports(path):
            origin = f"keras_dist.{module}" if namespace else f".{module}"
            imports[namespace].append(f"from {origin} import {name} as {name}\n")
            entries[namespace, name] = f"keras_dist.{module}.{name}"
    top = imports.pop("") + [f"from . import {name} as {name}\n" for name in sorted(imports)]
    written = {PACKAGE / "__init__.pyi": "".join([HEADER, *top, "\n__version__: str\n"])}
    for namespace, lines in imports.items():
        docstring = f'"""The public {namespace}."""\n\n'
        is_folder = (PACKAGE / namespace).is_dir()
        written[PACKAGE / (f"{namespace}/__init__.py" if is_folder else f"{namespace}.py")] = (
            "".join([HEADER, docstring, *lines])
        )
    return written | {PACKAGE.parent / "docs" / "api.md": reference(entries)}


def reference(entries: dict[tuple[str, str], str]) -> str:
    """MkDocs fills in each entry from its docstring."""
    parts = [f"<!-- {HEADER.strip('# ').strip()} -->\n\n# API reference\n"]
    for (namespace, name), path in sorted(entries.items()):
        public = ".".join(filter(None, ("keras_dist", namespace, name)))
        parts.append(f"## `{public}`\n\n::: {path}\n")
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the namespace is stale")
    only_checks = parser.parse_args().check
    for path, text in files().items():
        if not only_checks:
            path.write_text(text, encoding="utf-8")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path.name} is stale. Run: python api_gen.py")


if __name__ == "__main__":
    main()
