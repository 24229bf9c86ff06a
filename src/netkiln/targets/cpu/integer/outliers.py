"""Exact products of whole bytes where their instruction saturates, as on x86 without VNNI.

That instruction multiplies bytes and adds neighbours into 16 bits, which saturates if two
weights of one sign add up to more than 128. Few pairs of trained weights do. Each of those gives
its second weight to a list, the outliers, whose products `nk_add_outliers` adds afterwards.
"""

import numpy as np

from netkiln.ir import Array
from netkiln.ir.dims import ceil_div
from netkiln.ir.types import INT32

_LARGEST_PAIR = 128
#: An entry picks its inputs from a stretch of this many bytes, and gives each this high byte.
_STRETCH, _ZERO = 16, -0x8000
#: With more entries than this for each word and vector, widening all to int16 is faster.
_MAX_SHARE = 0.27


def pays(w: Array, lanes: int) -> bool:
    """`w` is `[*taps, channel, filter]`."""
    channels, filters = w.shape[-2:]
    if channels % 4 or channels < _STRETCH:
        return False
    vectors = ceil_div(filters, lanes)
    counts = np.count_nonzero(_stretches(split(w)[1], lanes, vectors), axis=-1)
    entries = ((counts.max(-1) + 1) // 2).sum()
    return bool(entries <= _MAX_SHARE * vectors * w.size / filters / 4)


def split(w: Array) -> tuple[Array, Array]:
    """Two parts that add up to `w`, in neither of which a pair can saturate."""
    outliers = np.zeros(w.shape, np.int8)
    first, second = w[..., ::2, :], w[..., 1::2, :]
    too_large = abs(first.astype(np.int16) + second) > _LARGEST_PAIR
    outliers[..., 1::2, :] = np.where(too_large, second, 0)
    return w - outliers, outliers


def listed(outliers: Array, lanes: int, vectors: int) -> Array:
    """`[run, element, filter]` as `nk_add_outliers` reads it, for this many vectors of filters."""
    stretches = _stretches(outliers, lanes, vectors)
    vector, run, stretch, lane, element = where = np.nonzero(stretches)
    # A lane's first two in a stretch go to that stretch's first entry, and so on.
    rank, half = np.divmod(np.cumsum(stretches != 0, -1, np.uint8)[where] - 1, 2)
    shape = (*stretches.shape[:3], _STRETCH)
    keys, entry = np.unique(
        np.ravel_multi_index((vector, run, stretch, rank), shape), return_inverse=True
    )
    # The last stretch of a run starts early, so as to end with it.
    first = np.minimum(stretch * _STRETCH, outliers.shape[1] - _STRETCH)
    entries = np.zeros((len(keys), 2 + 2 * lanes), INT32)
    entries[entry, 0], entries[entry, 1] = run, first
    picks, weights = _halves(entries)
    picks[entry, lane, half] = stretch * _STRETCH + element - first
    picks |= _ZERO
    weights[entry, lane, half] = stretches[where]
    slots = np.arange(vectors + 1)
    before = np.searchsorted(np.unravel_index(keys, shape)[0], slots)
    distances = len(slots) - slots + before * entries.shape[1]
    return np.concatenate([distances, entries.ravel()]).astype(INT32)


def unlisted(table: Array, shape: tuple[int, ...], words: int, lanes: int) -> Array:
    """The inverse of `listed`, as `[word, column, element]`, for runs of `words`."""
    found, slots = np.zeros(shape, np.int8), shape[1] // lanes + 1
    entries = table[slots:].reshape(-1, 2 + 2 * lanes)
    counts = np.diff(np.arange(slots) + table[:slots]) // entries.shape[1]
    columns = np.repeat(np.arange(slots - 1), counts)[:, None] * lanes + np.arange(lanes)
    picks, weights = _halves(entries)
    firsts = entries[:, 0] * 4 * words + entries[:, 1]
    word, element = np.divmod(firsts[:, None, None] + picks % _STRETCH, 4)
    np.add.at(found, (word, columns[..., None], element), weights)
    return found


def _halves(entries: Array) -> Array:
    """A view of their picks and weights, each as `[entry, lane, half]`."""
    halves = entries.view(np.int16)[:, 4:]
    return halves.reshape(len(entries), 2, halves.shape[1] // 4, 2).swapaxes(0, 1)


def _stretches(outliers: Array, lanes: int, vectors: int) -> Array:
    """It as `[vector, run, stretch, lane, element]`."""
    runs = outliers.reshape(-1, *outliers.shape[-2:])
    spare = ((0, 0), (0, -runs.shape[1] % _STRETCH), (0, vectors * lanes - runs.shape[2]))
    parts = np.pad(runs, spare).reshape(len(runs), -1, _STRETCH, vectors, lanes)
    return np.ascontiguousarray(parts.transpose(3, 0, 1, 4, 2))
