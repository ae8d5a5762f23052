"""The float64 oracle: obvious NumPy loops with their own equations and a hand-written backward pass.

It imports nothing from the rest of the package, so that a mistake there cannot hide here. Each forward function
returns its result together with a function that carries gradients back through it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
# (dh', dc') -> gradients of (input product, recurrent product, h where the cell reads it directly, c)
CellBackward = Callable[[Array, Array], tuple[Array, Array, Array | float, Array]]
# (input product, recurrent product, h, c) -> (h', c', backward). Cells without a c hand it on unchanged.
Cell = Callable[[Array, Array, Array, Array], tuple[Array, Array, CellBackward]]
# (dy, dhy, dcy) -> (dx, dhx, dcx, weight gradients)
ScanBackward = Callable[[Array, Array, Array], tuple[Array, Array, Array, dict[str, Array]]]

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
WEIGHT_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


@dataclass
class Result:
    """Outputs, and gradients if any output gradient was given. `cy` and `dcx` belong to the LSTM alone."""

    y: Array
    hy: Array
    cy: Array | None
    dx: Array | None = None
    dhx: Array | None = None
    dcx: Array | None = None
    dweights: dict[str, Array] = field(default_factory=dict)


def run(
    cell: str,
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    hx: ArrayLike | None = None,
    cx: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    cell_clip: tuple[float, float] | None = None,
    clamp_nan: bool = False,
    dropout: float = 0.0,
    seed: int = 0,
    first_row: int = 0,
    dy: ArrayLike | None = None,
    dhy: ArrayLike | None = None,
    dcy: ArrayLike | None = None,
) -> Result:
    """Run a stack of "lstm", "gru", "tanh" or "relu" layers forward, and backward if a gradient is given.

    `weights` has `state_dict` names, which also say how many layers and directions there are. A bias or projection
    may be missing; without `weight_ih_l0`, the input is added to every gate as it is. `x` and `dy` are
    [steps, batch, width], states are [layers * directions, batch, width], `resets` is [steps, batch], and an absent
    state or gradient means zeros. `cell_clip` bounds the LSTM's c where it is read; a NaN passes through it, or with
    `clamp_nan` becomes the lower bound. `first_row` places a part of a larger batch, for the dropout masks.
    """
    if cell not in GATES:
        raise ValueError(f"cell must be one of {', '.join(GATES)}, not {cell!r}")
    if cell_clip is not None and cell != "lstm":
        raise ValueError(f"cell_clip needs an LSTM, not {cell!r}")
    lstm = partial(_lstm, clip=partial(_clip, bounds=cell_clip, clamp_nan=clamp_nan))
    cells: dict[str, Cell] = {"lstm": lstm, "gru": _gru, "tanh": _tanh, "relu": _relu}

    directions = ["", "_reverse"] if "weight_hh_l0_reverse" in weights else [""]
    layers = sum(name.startswith("weight_hh_l") for name in weights) // len(directions)
    gate_rows, width = np.shape(weights["weight_hh_l0"])
    y = np.asarray(x, dtype=np.float64)
    steps, batch, _ = y.shape
    h_shape = (layers * len(directions), batch, width)
    c_shape = (layers * len(directions), batch, gate_rows // GATES[cell])
    h0, c0 = _or_zeros("hx", hx, h_shape), _or_zeros("cx", cx, c_shape)
    ends = np.full(batch, steps) if lengths is None else np.asarray(lengths)
    live = np.arange(steps)[:, None] < ends
    starts = live & (_or_zeros("resets", resets, (steps, batch)) != 0)

    hy, cy = np.empty(h_shape), np.empty(c_shape)
    scales: list[Array | float] = []
    backwards: list[ScanBackward] = []
    for layer in range(layers):
        outputs = []
        for direction in directions:
            slot, suffix = len(backwards), f"_l{layer}{direction}"
            own = {k: np.asarray(weights[k + suffix], np.float64) for k in WEIGHT_KINDS if k + suffix in weights}
            output, hy[slot], cy[slot], backward = _scan(
                cells[cell], own, y, h0[slot], c0[slot], live, starts, reverse=bool(direction)
            )
            outputs.append(output)
            backwards.append(backward)
        y = np.concatenate(outputs, axis=2)
        drops = dropout > 0 and layer < layers - 1
        scales.append(dropout_scale(dropout, seed, layer, y.shape, first_row) if drops else 1.0)
        y = y * scales[layer]

    result = Result(y, hy, cy if cell == "lstm" else None)
    if dy is None and dhy is None and dcy is None:
        return result

    gradient = _or_zeros("dy", dy, y.shape)
    dh_last, dc_last = _or_zeros("dhy", dhy, h_shape), _or_zeros("dcy", dcy, c_shape)
    dhx, dcx = np.empty(h_shape), np.empty(c_shape)
    for layer in reversed(range(layers)):
        shares = np.split(gradient * scales[layer], len(directions), axis=2)
        input_gradients = []
        for index, direction in enumerate(directions):
            slot = layer * len(directions) + index
            dx, dhx[slot], dcx[slot], own = backwards[slot](shares[index], dh_last[slot], dc_last[slot])
            input_gradients.append(dx)
            result.dweights |= {f"{kind}_l{layer}{direction}": value for kind, value in own.items()}
        gradient = np.sum(input_gradients, axis=0)
    result.dx, result.dhx, result.dcx = gradient, dhx, dcx if cell == "lstm" else None
    return result


def dropout_scale(p: float, seed: int, layer: int, shape: tuple[int, ...], first_row: int = 0) -> Array:
    """What `layer`'s output [steps, batch, units] is multiplied by: 0 where dropped, 1 / (1 - p) where kept."""
    if p == 1:
        return np.zeros(shape)
    step, row, unit = np.indices(shape, dtype=np.uint32, sparse=True)
    seed_high, seed_low = divmod(seed % 2**64, 2**32)
    bits = _mix(np.array([seed_low ^ layer], dtype=np.uint32))
    bits = _mix(bits + step)
    bits = _mix(bits ^ np.uint32(seed_high))
    bits = _mix(bits + row + np.uint32(first_row))
    bits = _mix(bits ^ unit)
    return (bits.astype(np.int64) >= round(p * 2**32)) / (1 - p)


def _mix(v: NDArray[Any]) -> NDArray[Any]:
    v = (v ^ (v >> 16)) * np.uint32(0x7FEB352D)
    v = (v ^ (v >> 15)) * np.uint32(0x31848BAB)
    return v ^ (v >> 16)


def _or_zeros(name: str, value: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    array = np.zeros(shape) if value is None else np.asarray(value, dtype=np.float64)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def _scan(
    cell: Cell, weights: dict[str, Array], x: Array, h0: Array, c0: Array, live: Mask, starts: Mask, reverse: bool
) -> tuple[Array, Array, Array, ScanBackward]:
    """One direction of one layer. A step touches only its live rows; the others stay zero in every array."""
    steps, batch, input_size = x.shape
    w_hh, w_hr = weights["weight_hh"], weights.get("weight_hr")
    skip_input = "weight_ih" not in weights
    w_ih = np.tile(np.eye(input_size), (len(w_hh) // input_size, 1)) if skip_input else weights["weight_ih"]
    # Going backwards, the boundary in front of step t + 1 is crossed on the way to step t.
    cleared = np.concatenate([starts[1:], np.zeros((1, batch), dtype=bool)]) if reverse else starts

    x = np.where(live[..., None], x, 0)
    from_x = (_rows(x) @ w_ih.T).reshape(steps, batch, len(w_hh))
    from_x += weights.get("bias_ih", 0.0)

    h, c = h0.copy(), c0.copy()
    y, h_before = np.zeros((2, steps, batch, h.shape[1]))
    unprojected = np.zeros((steps, batch, 0 if w_hr is None else c.shape[1]))
    tape = []
    for t in reversed(range(steps)) if reverse else range(steps):
        rows = live[t]
        h[cleared[t]] = c[cleared[t]] = 0
        h_before[t, rows] = h[rows]
        from_h = h[rows] @ w_hh.T + weights.get("bias_hh", 0.0)
        output, c[rows], cell_backward = cell(from_x[t, rows], from_h, h[rows], c[rows])
        if w_hr is not None:
            unprojected[t, rows] = output
            output = output @ w_hr.T
        y[t, rows] = h[rows] = output
        tape.append((t, cell_backward))

    def backward(dy: Array, dhy: Array, dcy: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
        dh, dc, d_outputs = dhy.copy(), dcy.copy(), np.zeros(dy.shape)
        d_from_x, d_from_h = np.zeros((2, steps, batch, len(w_hh)))
        for t, cell_backward in reversed(tape):
            rows = live[t]
            d_outputs[t, rows] = d_output = dh[rows] + dy[t, rows]
            of_x, of_h, dh_direct, dc[rows] = cell_backward(d_output if w_hr is None else d_output @ w_hr, dc[rows])
            d_from_x[t, rows], d_from_h[t, rows] = of_x, of_h
            dh[rows] = of_h @ w_hh + dh_direct
            dh[cleared[t]] = dc[cleared[t]] = 0
        gradients = {
            "weight_ih": _rows(d_from_x).T @ _rows(x),
            "weight_hh": _rows(d_from_h).T @ _rows(h_before),
            "bias_ih": _rows(d_from_x).sum(axis=0),
            "bias_hh": _rows(d_from_h).sum(axis=0),
            "weight_hr": _rows(d_outputs).T @ _rows(unprojected),
        }
        return (_rows(d_from_x) @ w_ih).reshape(x.shape), dh, dc, {kind: gradients[kind] for kind in weights}

    return y, h, c, backward


def _rows(a: Array) -> Array:
    """[steps, batch, width] as one matrix, so that one large product serves every step."""
    return a.reshape(a.shape[0] * a.shape[1], a.shape[2])


def _sigmoid(a: Array) -> Array:
    small = np.exp(-np.abs(a))  # never overflows
    return np.where(a >= 0, 1, small) / (1 + small)


def _tanh_slope(a: Array) -> Array:
    return 4 * _sigmoid(2 * a) * _sigmoid(-2 * a)  # from |a| = 19 on, 1 - tanh(a)**2 is nothing but rounding


def _clip(c: Array, bounds: tuple[float, float] | None, clamp_nan: bool) -> tuple[Array, Mask]:
    """The clipped value, and where a gradient passes (the bounds included, as in `torch.clamp`)."""
    if bounds is None:
        return c, np.ones(c.shape, dtype=bool)
    low, high = bounds
    return np.clip(np.fmax(c, low) if clamp_nan else c, low, high), (low <= c) & (c <= high)


def _lstm(
    from_x: Array, from_h: Array, h: Array, c: Array, clip: Callable[[Array], tuple[Array, Mask]]
) -> tuple[Array, Array, CellBackward]:
    a_i, a_f, a_g, a_o = np.split(from_x + from_h, 4, axis=1)
    i, f, g, o = _sigmoid(a_i), _sigmoid(a_f), np.tanh(a_g), _sigmoid(a_o)
    c_read, c_passes = clip(c)
    c_new = f * c_read + i * g
    c_new_read, c_new_passes = clip(c_new)
    squashed = np.tanh(c_new_read)

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, float, Array]:
        dc = dc + np.where(c_new_passes, dh * o * _tanh_slope(c_new_read), 0)
        d_i = dc * g * i * _sigmoid(-a_i)
        d_f = dc * c_read * f * _sigmoid(-a_f)
        d_g = dc * i * _tanh_slope(a_g)
        d_o = dh * squashed * o * _sigmoid(-a_o)
        d_gates = np.concatenate([d_i, d_f, d_g, d_o], axis=1)
        return d_gates, d_gates, 0.0, np.where(c_passes, dc * f, 0)

    return o * squashed, c_new, backward


def _gru(from_x: Array, from_h: Array, h: Array, c: Array) -> tuple[Array, Array, CellBackward]:
    x_r, x_z, x_n = np.split(from_x, 3, axis=1)
    h_r, h_z, h_n = np.split(from_h, 3, axis=1)
    r, z, not_z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z), _sigmoid(-x_z - h_z)
    n = np.tanh(x_n + r * h_n)

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, Array, Array]:
        d_n = dh * not_z * _tanh_slope(x_n + r * h_n)
        d_z = dh * (h - n) * z * not_z
        d_r = d_n * h_n * r * _sigmoid(-x_r - h_r)
        return np.concatenate([d_r, d_z, d_n], axis=1), np.concatenate([d_r, d_z, d_n * r], axis=1), dh * z, dc

    return not_z * n + z * h, c, backward


def _tanh(from_x: Array, from_h: Array, h: Array, c: Array) -> tuple[Array, Array, CellBackward]:
    h_new = np.tanh(from_x + from_h)

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, float, Array]:
        d_sum = dh * _tanh_slope(from_x + from_h)
        return d_sum, d_sum, 0.0, dc

    return h_new, c, backward


def _relu(from_x: Array, from_h: Array, h: Array, c: Array) -> tuple[Array, Array, CellBackward]:
    h_new = np.maximum(from_x + from_h, 0)

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, float, Array]:
        d_sum = np.where(h_new <= 0, 0, dh)
        return d_sum, d_sum, 0.0, dc

    return h_new, c, backward
