"""A likelihood's predictors, and the ways in which its unmasked variables can move them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, toposort

from bayesdrop._graph.affine.linear_ops import rule_for
from bayesdrop._graph.evaluation import value_inputs
from bayesdrop._stage.calibration import Draws, Move

_MOST_DIRECTIONS = 200
_NEGLIGIBLE = 1e-4  # of a direction's effect


def predictors_of(
    rv: Variable,
    masks: Collection[Variable],
    late: Collection[Variable],
    given: Collection[Variable],
) -> list[Variable]:
    """The last values on the way to `rv` that are affine in the masks, and free of the `late`.

    Nothing is followed through a variable whose value is `given`.
    """
    moved, affine, found = set(masks), set(masks), []
    tainted = set(late)
    for node in toposort([rv], blockers=[*masks, *given]):
        read = value_inputs(node)
        masked = [k for k, var in enumerate(node.inputs) if var in moved and var in read]
        if not tainted.isdisjoint(read):
            tainted.update(node.outputs)
        for out in node.outputs if masked else ():
            moved.add(out)
            inputs = [node.inputs[k] for k in masked]
            if affine.issuperset(inputs) and out not in tainted and rule_for(out, masked):
                affine.add(out)
            else:
                found += [var for var in inputs if var in affine]
    found = list(dict.fromkeys(found))
    # A multiple of another predictor is no further one.
    first = [h for h in found if not any(o in ancestors([h]) for o in found if o is not h)]
    return first if set(masks).isdisjoint(ancestors([rv], [*first, *given])) else found


def directions(shapes: Mapping[str, tuple[int, ...]], by_entry: Collection[str]) -> list[Move]:
    """Each variable as a whole or, for some while there is room, each of its entries."""
    found: list[Move] = []
    for name, shape in sorted(shapes.items(), key=lambda pair: np.prod(pair[1])):
        size = int(np.prod(shape))
        if name in by_entry and len(found) + size <= _MOST_DIRECTIONS:
            found += [{name: unit.reshape(shape)} for unit in np.eye(size)]
        else:
            found.append({name: np.ones(shape)})
    return found


def unmasked_moves(
    tried: Sequence[Move], draws: Draws, predictor: Callable[[Draws, float], NDArray]
) -> tuple[list[Move], list[Move]]:
    """The levels, and all the moves that change the predictor without changing what masks add.

    Both are sums of those `tried`: in a centred hierarchy the level moves a mean with all its
    effects. `predictor` takes draws and one gain for every node, and gives (draws, rows, outputs).
    """
    if not tried:
        return [], []
    (plain, added), (other, other_added) = (_effects(tried, draws, s, predictor) for s in (0, -1))
    sizes = np.linalg.norm(_flat(plain), axis=1)
    is_affine = np.linalg.norm(_flat(plain - other), axis=1) < _NEGLIGIBLE * sizes
    if not is_affine.any():
        return [], []
    basis = np.eye(len(tried))[is_affine] / sizes[is_affine, None]
    plain, added, other_added = (np.nan_to_num(each) for each in (plain, added, other_added))
    basis = _without(basis, np.hstack([_flat(added), _flat(other_added)]))
    levels = _without(basis, _flat(plain - plain.mean(axis=1, keepdims=True)))
    # Each level moves its own mix of the outputs, by 1 in all.
    turn, lengths, _ = np.linalg.svd(levels @ plain.mean(axis=1), full_matrices=False)
    is_felt = lengths * np.sqrt(plain.shape[1]) > np.sqrt(_NEGLIGIBLE)
    levels = (turn.T @ levels)[is_felt] / lengths[is_felt, None]
    return list(_sums(tried, levels, sizes)), list(_sums(tried, basis, sizes))


def _effects(
    tried: Sequence[Move], draws: Draws, s: int, predictor: Callable[[Draws, float], NDArray]
) -> tuple[NDArray, NDArray]:
    """Of each move from draw `s`: on the plain predictor, and on what a gain adds to it."""
    batch = {k: np.repeat(values[[s]], len(tried) + 1, axis=0) for k, values in draws.items()}
    for k, move in enumerate(tried, 1):
        for name, step in move.items():
            batch[name][k] += step
    plain, gained = predictor(batch, 0.0), predictor(batch, 1.0)
    added = gained - plain
    # What is added shrinks with the rate, and must still tell the masked from the rest.
    scale = np.abs(plain[1:] - plain[0]).max() / max(np.abs(added[1:] - added[0]).max(), 1e-300)
    is_rounding = (
        np.abs(added[1:] - added[0]) < 1e3 * np.finfo(plain.dtype).eps * np.abs(gained).max()
    )
    return plain[1:] - plain[0], np.where(is_rounding, 0.0, scale * (added[1:] - added[0]))


def _flat(effects: NDArray) -> NDArray:
    return effects.reshape(len(effects), -1)


def _without(basis: NDArray, effects: NDArray) -> NDArray:
    """The sums of the rows of `basis` that have none of these effects."""
    felt = basis @ effects
    values, vectors = np.linalg.eigh(felt @ felt.T)
    return vectors[:, values < _NEGLIGIBLE**2].T @ basis


def _sums(tried: Sequence[Move], amounts: NDArray, sizes: NDArray) -> Iterator[Move]:
    for row in amounts:
        total: dict[str, NDArray] = {}
        shares = np.abs(row * sizes)
        for k in np.flatnonzero(shares > _NEGLIGIBLE * shares.max()).tolist():
            [(name, step)] = tried[k].items()
            total[name] = total.get(name, 0.0) + row[k] * step
        yield total
