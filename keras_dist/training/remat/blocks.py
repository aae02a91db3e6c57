"""Finds the blocks of a model to checkpoint: repeated layers, or those that the user selects."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import keras

from keras_dist import compat


@dataclass(frozen=True, eq=False)
class Block:
    """A unit of checkpointing: one layer, or consecutive nodes of a Functional model."""

    layers: tuple[keras.Layer, ...]
    graph: keras.Function | None = None
    nodes: tuple[compat.Node, ...] = ()

    @property
    def name(self) -> str:
        return " to ".join(dict.fromkeys((self.layers[0].name, self.layers[-1].name)))


def selected_blocks(layer: keras.Layer, selects: Callable[[keras.Layer], bool]) -> list[Block]:
    """Returns the outermost layers inside `layer` that `selects` accepts."""

    def inside(parent: keras.Layer) -> Iterator[keras.Layer]:
        for child in _children(parent):
            yield from [child] if selects(child) else inside(child)

    return [Block((each,)) for each in {id(x): x for x in inside(layer)}.values()]


def repeated_blocks(model: keras.Layer) -> list[Block]:
    """Returns repeated runs of graph nodes, and sibling layers of equal class and weight shapes."""
    seen: set[int] = set()

    def inside(parent: keras.Layer) -> Iterator[Block]:
        graph = compat.graph_of(parent)
        stretches = _repeated_stretches(graph) if graph else []
        seen.update(id(layer) for stretch in stretches for layer in stretch.layers)
        yield from stretches
        children = [child for child in _children(parent) if id(child) not in seen]
        seen.update(map(id, children))
        counts = Counter(map(_kind, children))
        for child in children:
            siblings = counts[_kind(child)]
            if siblings > 1 and _is_composite(child) and not _is_stack(child, siblings):
                yield Block((child,))
            else:
                yield from inside(child)

    return list(inside(model))


def _is_stack(layer: keras.Layer, siblings: int) -> bool:
    """Whether the layer is a whole model among a few twins, such as a policy and its reference."""
    blocks = repeated_blocks(layer)
    if len(blocks) < siblings + (not isinstance(layer, keras.Model)):
        return False
    inside = {id(inner) for block in blocks for x in block.layers for inner in compat.all_layers(x)}
    rest = (x for x in compat.all_layers(layer) if id(x) not in inside and _children(x))
    composites = filter(_is_composite, rest)
    return not any(inside.isdisjoint(map(id, compat.all_layers(x))) for x in composites)


def _children(layer: keras.Layer) -> list[keras.Layer]:
    inner = (x for x in compat.sublayers(layer) if not isinstance(x, keras.layers.InputLayer))
    own_graph = compat.graph_of(layer)
    return [x for x in inner if x is not own_graph]


def _kind(operation: keras.Operation) -> tuple[type, Hashable]:
    return type(operation), tuple(tuple(w.shape) for w in getattr(operation, "weights", ()))


def _is_composite(operation: keras.Operation) -> bool:
    """Whether it has several matrices. With only one, checkpointing would save little."""
    weights = getattr(operation, "weights", ())
    return sum(len(weight.shape) > 1 and weight.name != "bias" for weight in weights) > 1


def _repeated_stretches(graph: keras.Function) -> list[Block]:
    pieces = list(_pieces(graph))
    kinds = [tuple(_kind(node.operation) for node in piece) for piece in pieces]
    counts = Counter(kinds)

    def size(pair: tuple[list[compat.Node], tuple]) -> str:
        piece, kind = pair
        if counts[kind] < 2 or (len(piece) == 1 and _is_composite(piece[0].operation)):
            return "no stretch"
        return "small" if len(piece) == 1 else "large"

    stretches = []
    for group, pairs in itertools.groupby(zip(pieces, kinds, strict=True), size):
        own = [piece for piece, _ in pairs]
        if group == "large":
            stretches += own
        elif group == "small" and len(own) > 3:
            # A chain of n layers then saves about sqrt(n) inputs, and recomputes as many at once.
            chain, length = [node for (node,) in own], _stretch_length(own)
            stretches += [chain[start : start + length] for start in range(0, len(chain), length)]
    blocks = (Block(_layers_of(nodes), graph, tuple(nodes)) for nodes in stretches)
    return [block for block in blocks if any(layer.weights for layer in block.layers)]


def _stretch_length(chain: Sequence[list[compat.Node]]) -> int:
    """Returns about sqrt(len(chain)), in whole periods of the chain so that blocks are alike."""
    period = len({_kind(node.operation) for (node,) in chain})
    return period * max(round(math.sqrt(len(chain)) / period), 1)


def _layers_of(nodes: Sequence[compat.Node]) -> tuple[keras.Layer, ...]:
    return tuple(node.operation for node in nodes if isinstance(node.operation, keras.Layer))


def _pieces(graph: keras.Function) -> Iterator[list[compat.Node]]:
    """Cuts the graph wherever only one tensor that depends on weights is still needed."""
    nodes = compat.nodes_of(graph)
    uses = Counter(id(x) for node in nodes for x in node.input_tensors)
    alive: set[int] = set()
    piece = []
    for node in nodes:
        inputs = list(map(id, node.input_tensors))
        is_learned = getattr(node.operation, "weights", ()) or alive.intersection(inputs)
        uses.subtract(inputs)
        alive = {x for x in alive.union(map(id, node.outputs if is_learned else ())) if uses[x]}
        piece.append(node)
        if len(alive) <= 1:
            yield piece
            piece = []
