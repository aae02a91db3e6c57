"""Lists the public functions and classes of the installed Keras."""

import functools
import inspect

import keras

NAMESPACES = ("ops", "random", "layers", "losses", "metrics", "optimizers")


def resolve(name):
    """Returns what a name such as "ops.image.resize" means, or None if this Keras lacks it."""
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), keras)


def canonical_name(name):
    """Returns the one name under which a subject and its aliases are listed, or None."""
    return _names_by_identity().get(id(resolve(name)))


def list_subjects():
    return sorted(_names_by_identity().values())


def family_of(subject):
    return subject.rpartition(".")[0]


@functools.cache
def _names_by_identity():
    # `keras.ops` re-exports most of its submodules; they go first so that each is a family.
    submodules = [f"ops.{name}" for name, _ in inspect.getmembers(keras.ops, inspect.ismodule)]
    names = {}
    for namespace in (*submodules, *NAMESPACES):
        members = inspect.getmembers(resolve(namespace), callable)
        # Among aliases, the name that the object gives itself wins.
        members.sort(key=lambda member: member[0] != member[1].__name__)
        for name, member in members:
            if not name.startswith("_"):
                names.setdefault(id(member), f"{namespace}.{name}")
    return names
