"""Checks what import-linter cannot see: private Keras names, branches on the backend, and cycles.

python -m integration_tests.boundaries
"""

import ast
import functools
import graphlib
import importlib.util
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "keras_dist"
BACKENDS = {
    path.name for path in (PACKAGE / "backends").iterdir() if (path / "trainer.py").exists()
}
_OF_PYTHON = {"_replace", "_asdict", "_fields", "_getframe", "_exit"}
# JAX and TensorFlow have private names that Keras has too. These are theirs in a backend's folder.
_OF_FRAMEWORKS = {
    "_name",
    "_inputs",
    "_shared_name",
    "_unique_id",
    "_serialize_to_tensors",
    "_restore_from_tensors",
}


@functools.cache
def private_keras_names():
    source = Path(importlib.util.find_spec("keras").origin).parent / "src"
    files = (path for path in source.rglob("*.py") if "legacy" not in path.parts)
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    return set(re.findall(r"(?:\.|def )(_[a-z]\w*)", text)) - _OF_PYTHON


def _own_attributes(tree):
    """Uses of `self._name` where no class of Keras's is a base, and so none can be meant."""
    for owner in ast.walk(tree):
        if isinstance(owner, ast.ClassDef):
            from_keras = re.search(r"keras|compat", " ".join(map(ast.unparse, owner.bases)))
            inherited = _inherited_names() if from_keras else ()
            for node in ast.walk(owner):
                is_own = isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
                if is_own and node.attr not in inherited:
                    yield node


def _inherited_names():
    return {"_layout_map", "_device_mesh", "_devices", "_axes", "_axis_names", "_shape", "_model"}


def faults_in(text, path):
    """`path` is the module's, from the package's folder."""
    tree, parts = ast.parse(text), Path(path).parts
    is_backend = parts[0] == "backends" and parts[1] in BACKENDS
    own = set(_own_attributes(tree))
    own |= {part for x in ast.walk(tree) if isinstance(x, ast.JoinedStr) for part in x.values}
    for node in ast.walk(tree):
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        name = getattr(node, "module", name)
        if parts[0] != "compat" and isinstance(name, str) and node not in own:
            is_private = name in private_keras_names() and not (
                is_backend and name in _OF_FRAMEWORKS
            )
            if is_private or "keras.src" in name:
                yield f"{path}:{node.lineno}: {name} is private to Keras, and belongs in compat/."
        call = ast.unparse(node) if isinstance(node, ast.Call) else ""
        if re.match(r"\S*import_module\(.*keras_dist", call):
            yield f"{path}:{node.lineno}: an import by a string would hide a cycle from this check."
        is_branch = isinstance(node, ast.Compare | ast.Match) and not is_backend
        if is_branch and BACKENDS & {getattr(x, "value", None) for x in ast.walk(node)}:
            yield f"{path}:{node.lineno}: shared code must ask the backend, not test its name."


def import_cycles():
    import grimp

    graph = grimp.build_graph(PACKAGE.name, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        yield f"These modules import each other: {error.args[1]}"


def main():
    sources = (path for path in PACKAGE.rglob("*.py") if not path.name.endswith("_test.py"))
    faults = [x for p in sources for x in faults_in(p.read_text("utf-8"), p.relative_to(PACKAGE))]
    return "\n".join([*faults, *import_cycles()]) or None


if __name__ == "__main__":
    sys.exit(main())
