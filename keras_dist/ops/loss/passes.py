"""Computes functions of each token's logits in tiles, for losses whose reduction we do not see.

A token's weight in the loss is known only in the backward pass, so that pass computes the tiles
again. Functions of the same logits share both passes:

- Each new function gets a forward pass that also computes the earlier ones. The backend then points
  the earlier results to it, which leaves their own passes dead code.
- A function's backward pass only notes its cotangent. All depend on one `anchor` of the head, whose
  backward pass therefore comes last, and does the work for all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras import ops

from keras_dist import compat
from keras_dist.backends import backend
from keras_dist.core.types import Function, Nested, Shape, Tensor, unchanged
from keras_dist.ops.loss.tiles import Measure, Projection, TiledHead
from keras_dist.ops.loss.tiling import Tiling
from keras_dist.ops.manual.local_tensors import is_local
from keras_dist.runtime.trace import current_trace


class Source:
    """Where some logits come from. By default they are their own hidden states."""

    knows_layouts = True

    def __init__(self, hidden: Tensor, frozen: Source | None = None) -> None:
        self.hidden = hidden
        self.frozen: Source = frozen or self
        """The same values with no gradient. They stay valid when the differentiation has ended."""
        self.terms: dict[object, list[_Term]] = {}
        self.anchors: dict[object, tuple[Tensor, list[Nested]]] = {}
        """Both are kept for each traced function, since a tensor cannot leave the one it is in."""

    def with_hidden(self, hidden: Tensor) -> Source:
        """Returns the same source outside the inner trace that it was made in."""
        return Source(hidden)

    def projection(self) -> Projection:
        return Projection(self.hidden, (), self.hidden.shape[-1], lambda logits, _: logits)

    def tiling(self, tokens: Shape) -> Tiling:
        raise NotImplementedError


class Logits(NamedTuple):
    """The note that a traced tensor of logits carries."""

    head: Source
    finish: Callable[[Tensor], Tensor] = unchanged
    """What has been done to each token of the head's output since, such as a cast or a soft cap."""
    obstacle: Callable[[], str | None] = lambda: None
    """Returns why a single tile cannot be computed, if it cannot. Asking may take a trace."""

    def without_gradient(self) -> Logits:
        return self._replace(head=self.head.frozen)


class _Term(NamedTuple):
    function: Function
    labels: Tensor
    logits: tuple[Logits, ...]
    results: list[Tensor]
    """Its value, from each forward pass that has computed it."""

    def measure(self, heads: Sequence[Source], labels: Tensor) -> Measure:
        def function(labels: Tensor, *tiles: Tensor) -> Tensor:
            own = (x.finish(tiles[heads.index(x.head)]) for x in self.logits)
            return self.function(labels, *own)

        return Measure(function, labels)


def obstacle(x: Tensor) -> str | None:
    """Returns why a tensor's tokens cannot be computed in tiles here, if they cannot."""
    logits = compat.origin_of(x) if backend().arrays.is_traced(x) else None
    if logits is None or compat.in_symbolic_scope() or is_local():
        return "the logits do not come straight from a head"
    if backend().autodiff.order_of(x) > 1:
        return "the loss may be differentiated twice"
    if not all(isinstance(size, int) for size in x.shape):
        backend().origins.require_sizes(True)
        return "the function is traced with sizes that are left open"
    return "there are no tokens" if 0 in x.shape or len(x.shape) < 2 else logits.obstacle()


def per_token(
    function: Function, labels: Tensor, tensors: Sequence[Tensor], likely: Function | None = None
) -> Tensor | None:
    """Returns `function(labels, *tensors)`, a number for each token, or None if none can be tiled.

    `likely` is a function of the first tensor alone that is worth computing in the same pass.
    """
    causes, autodiff = list(map(obstacle, tensors)), backend().autodiff
    if all(causes):
        if step := current_trace().fused_loss:
            step.paths.append(f"plain, because {causes[0]}")
        return None
    notes = [
        Logits(Source(x, Source(autodiff.primal_of(x)))) if cause else compat.origin_of(x)
        for x, cause in zip(tensors, causes, strict=True)
    ]
    tokens, leader = tuple(tensors[causes.index(None)].shape[:-1]), notes[causes.index(None)].head
    loop = functools.partial(
        TiledHead, tokens=tokens, tiling=leader.tiling(tokens), knows_layouts=leader.knows_layouts
    )
    labels = labels if labels is None else ops.stop_gradient(labels)
    term = _Term(function, labels, tuple(x.without_gradient() for x in notes), [])
    guesses = [_Term(likely, None, term.logits[:1], [])] if likely and autodiff.PRUNES_LOOPS else []
    value = _forward(term, guesses, loop)
    heads = list(dict.fromkeys(x.head for x in notes if x.head is not x.head.frozen))
    if not heads:
        return value
    anchors = [_anchor(head, loop) for head in heads]
    term = term._replace(logits=tuple(notes))
    sources = list(dict.fromkeys(x.head for x in notes))
    projections = [head.frozen.projection() for head in sources]

    def note_cotangent(upstream: Tensor, saved: Nested) -> list[Tensor]:
        given = dict(zip(sources, map(Projection.with_tensors, projections, saved[1]), strict=True))
        for _, pending in anchors:
            pending.append((term._replace(labels=saved[0]), given, upstream))
        return [ops.zeros(()) for _ in anchors]

    saved = labels, [each.tensors for each in projections]
    return autodiff.with_gradient(value, [x for x, _ in anchors], note_cotangent, saved)


def _forward(term: _Term, guesses: list[_Term], loop: Function) -> Tensor:
    scope, autodiff = backend().autodiff.scope(), backend().autodiff
    found = (x for logits in term.logits for x in logits.head.terms.get(scope, ()))
    terms = list({id(x): x for x in found}.values())
    for wanted in (term, *guesses):
        same = [x for x in terms if x.labels is wanted.labels and x[:3:2] == wanted[:3:2]]
        if same and wanted is term:
            return same[0].results[-1]
        terms += [] if same else [wanted]
    heads = list(dict.fromkeys(x.head for each in terms for x in each.logits))
    measures = [each.measure(heads, each.labels) for each in terms]
    values = loop([head.projection() for head in heads]).run(measures).values
    for each, value in zip(terms, values, strict=True):
        each.results.append(autodiff.superseding(each.results, value))
    for head in heads:
        head.terms[scope] = terms
    return term.results[-1]


def _anchor(head: Source, loop: Function) -> tuple[Tensor, list[Nested]]:
    """Returns a scalar that depends on the head, and the list of its backward pass's work."""
    scope, pending = backend().autodiff.scope(), list[Nested]()

    def backward(*_: Nested) -> list[Tensor]:
        if not pending:
            return [ops.zeros(shape, dtype) for shape, dtype in kinds]
        terms, given, upstreams = zip(*pending, strict=True)
        pending.clear()
        projections = {key: each for own in given for key, each in own.items()}
        heads = sorted(projections, key=lambda each: each is not head)
        measures = [term.measure(heads, term.labels) for term in terms]
        found = loop([projections[each] for each in heads]).run(measures, upstreams)
        pairs = zip(found.gradients, kinds, strict=True)
        return [ops.cast(ops.reshape(x, shape), dtype) for x, (shape, dtype) in pairs]

    if scope not in head.anchors:
        own = head.projection()
        operands = [own.hidden, *(weight.value for weight in own.weights if weight.is_trained)]
        kinds = [(tuple(x.shape), ops.dtype(x)) for x in operands]
        anchor = backend().autodiff.with_gradient(ops.zeros(()), operands, backward, ())
        head.anchors[scope] = anchor, pending
    return head.anchors[scope]
