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
#: With more entries than this for each word and vector, widening all to int16 is faster.
_MAX_SHARE = 0.18


def pays(w: Array, lanes: int) -> bool:
    """`w` is `[*taps, channel, filter]`."""
    channels, filters = w.shape[-2:]
    if channels % 4 or channels < 4 * lanes:
        return False
    vectors = ceil_div(filters, lanes)
    counts = np.count_nonzero(_stretches(split(w)[1], lanes, vectors), axis=-1)
    return bool(counts.max(-1).sum() <= _MAX_SHARE * vectors * w.size / filters / 4)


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
    vector, run, stretch, lane, word = where = np.nonzero(stretches)
    # A lane's first word in a stretch goes to that stretch's first entry, and so on.
    rank = np.cumsum(stretches != 0, -1, np.uint8)[where] - 1
    shape = (*stretches.shape[:3], lanes)
    keys, entry = np.unique(
        np.ravel_multi_index((vector, run, stretch, rank), shape), return_inverse=True
    )
    # The last stretch of a run starts early, so as to end with it.
    first = np.minimum(stretch * lanes, outliers.shape[1] // 4 - lanes)
    entries = np.zeros((len(keys), 2 + 2 * lanes), INT32)
    entries[entry, 0], entries[entry, 1] = run, 4 * first
    entries[entry, 2 + lane] = stretch * lanes + word - first
    entries[entry, 2 + lanes + lane] = stretches[where]
    slots = np.arange(vectors + 1)
    before = np.searchsorted(np.unravel_index(keys, shape)[0], slots)
    distances = len(slots) - slots + before * entries.shape[1]
    return np.concatenate([distances, entries.ravel()]).astype(INT32)


def unlisted(table: Array, shape: tuple[int, ...], words: int, lanes: int) -> Array:
    """The inverse of `listed`, as `[word, column, element]`, for runs of `words`."""
    found, slots = np.zeros(shape[:2], INT32), shape[1] // lanes + 1
    entries = table[slots:].reshape(-1, 2 + 2 * lanes)
    counts = np.diff(np.arange(slots) + table[:slots]) // entries.shape[1]
    columns = np.repeat(np.arange(slots - 1), counts)[:, None] * lanes + np.arange(lanes)
    rows = entries[:, :1] * words + entries[:, 1:2] // 4 + entries[:, 2 : 2 + lanes]
    np.add.at(found, (rows, columns), entries[:, 2 + lanes :])
    return found.view(np.int8).reshape(shape)


def _stretches(outliers: Array, lanes: int, vectors: int) -> Array:
    """Its words as `[vector, run, stretch, lane, word]`. A stretch has as many words as lanes."""
    runs = outliers.reshape(-1, *outliers.shape[-2:])
    spare = ((0, 0), (0, -runs.shape[1] % (4 * lanes)), (0, vectors * lanes - runs.shape[2]))
    parts = np.pad(runs, spare).reshape(len(runs), -1, 4 * lanes, vectors, lanes)
    return np.ascontiguousarray(parts.transpose(3, 0, 1, 4, 2)).view("<i4")
