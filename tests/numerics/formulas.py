"""ONNX operators as their specification states them, on `[batch, channels, height, width]`."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, size, stride, pad, fill=0):
    """`[batch, channels, row, column, y, x]`."""
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def conv(x, w, stride, pad, groups):
    seen = windows(x, w.shape[-1], stride, pad)
    seen = seen.reshape(len(x), groups, -1, *seen.shape[2:])
    y = np.einsum("ngcrsyx,gfcyx->ngfrs", seen, w.reshape(groups, -1, *w.shape[1:]))
    return y.reshape(len(x), -1, *y.shape[3:])


def conv_transpose(x, w, stride, dilation):
    """Each input pixel adds its own copy of the weights to the output."""
    rows, columns = ((n - 1) * stride + 1 for n in x.shape[2:])
    more_rows, more_columns = ((n - 1) * dilation for n in w.shape[2:])
    y = np.zeros((len(x), w.shape[1], rows + more_rows, columns + more_columns))
    for i, j in np.ndindex(*w.shape[2:]):
        reached = y[:, :, i * dilation :, j * dilation :][:, :, :rows:stride, :columns:stride]
        reached += np.einsum("ncrs,cf->nfrs", x.astype(float), w[:, :, i, j])
    return y


def normalized(x, axes, epsilon=1e-5):
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + epsilon)


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def doubled(x, axis):
    """Linear resizing by 2, with pixel `i` of the result at `i / 2` in the input."""
    x = np.moveaxis(x, axis, 0)
    between = (x + np.concatenate([x[1:], x[-1:]])) / 2
    return np.moveaxis(np.stack([x, between], 1).reshape(-1, *x.shape[1:]), 0, axis)
