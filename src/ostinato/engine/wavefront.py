"""A stack whose layers overlap: time is cut into chunks, and each layer runs one chunk behind the one that feeds it.

    layer 2         0 1 2 3
    layer 1       0 1 2 3
    layer 0     0 1 2 3        a column is a round: one launch, in which the layers are the scan's directions

Between rounds, one group of products takes each finished chunk to the next layer.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ostinato.backends.gemm import INPUT_GRADIENT, INPUT_PRODUCT
from ostinato.backends.interface import Scan, ScanArgs
from ostinato.engine.call import Call, LayerGradients, OptionalStates, Saved
from ostinato.engine.products import (
    input_gradient,
    input_products,
    room_for_gradients,
    write_input_gradient,
    write_input_products,
)
from ostinato.spec.network import Weights
from ostinato.spec.sequences import Span
from ostinato.spec.sizes import ceil_div


def _rounds(call: Call, chunks: int, hand_over: Callable[[dict[int, Span]], None]) -> Iterator[Span]:
    """`hand_over` gets the span that each layer has just finished, by how far that layer is behind the leading one."""
    steps, handovers = call.sequences.steps, call.schedule.network.num_layers - 1
    size = ceil_div(steps, chunks)
    for leading in range(0, steps + handovers * size, size):
        yield Span(leading, size)
        firsts = enumerate(range(leading, leading - handovers * size, -size))
        hand_over({behind: Span(first, min(size, steps - first)) for behind, first in firsts if 0 <= first < steps})


def _carried(call: Call, given: OptionalStates, like: Tensor) -> list[Tensor]:
    """The states that every round reads and overwrites, in float32."""
    sizes = call.schedule.network.state_sizes
    return [
        like.new_zeros(*call.state_shape, size, dtype=torch.float32)
        if state is None
        else like.new_empty(state.shape, dtype=torch.float32).copy_(state)
        for state, size in zip(given, sizes, strict=True)
    ]


def _by_layer(call: Call, weights: Sequence[Tensor]) -> list[Weights]:
    network = call.schedule.network
    return [network.layer_weights(weights, index)[0] for index in range(network.num_layers)]


def forward(
    scan: Scan, call: Call, x: Tensor, initial: OptionalStates, flat_weights: Sequence[Tensor]
) -> tuple[Tensor | None, list[Tensor | None], Saved | None]:
    schedule, sequences, weights = call.schedule, call.sequences, _by_layer(call, flat_weights)
    layers, saves, backend = schedule.layers, schedule.trains, schedule.backend
    # The layers are at different steps, so in inference they share one output and one record.
    distinct, sharers = (len(layers), 1) if saves else (1, len(layers))
    outputs = tuple(x.new_empty(*x.shape[:-1], schedule.network.output_size) for _ in range(distinct)) * sharers
    records = tuple(x.new_empty(sequences.rows, 1, layers[0].record_pitch(saves)) for _ in range(distinct)) * sharers

    def hand_over(finished: dict[int, Span]) -> None:
        products = []
        for index, span in finished.items():
            rows, above = sequences.rows_in(span), index + 1
            call.dropped(outputs[index], index, backend, rows)
            products += input_products(layers[above], [weights[above]], outputs[index], records[above], rows)
        backend.multiply(products, INPUT_PRODUCT, schedule.precision)

    write_input_products(layers[0], weights[:1], x, records[0], backend)
    states, rounds = _carried(call, initial, x), _rounds(call, schedule.forward.chunks, hand_over)
    scan(ScanArgs(sequences, weights, x, 0, states, states, outputs, records, rounds=rounds))
    return (
        outputs[-1],
        [state.to(x.dtype) for state in states],
        Saved([x, *outputs[:-1]], list(records)) if saves else None,
    )


def backward(
    scan: Scan,
    call: Call,
    saved: Saved,
    flat_weights: Sequence[Tensor],
    dy: Tensor | None,
    final_gradients: OptionalStates,
    wants_dx: bool,
    wants_initial: Sequence[bool],
    consumes_saved: bool,
) -> tuple[Tensor | None, list[Tensor | None], list[LayerGradients]]:
    schedule, sequences, weights = call.schedule, call.sequences, _by_layer(call, flat_weights)
    layers, x, hidden, backend = schedule.layers, saved.inputs[0], saved.inputs[1], schedule.backend
    slots = tuple(room_for_gradients(layers[0], record, consumes_saved) for record in saved.records)
    between = hidden.new_empty(hidden.shape)  # the gradient of every output but the last
    given = (between,) * (len(layers) - 1) + (hidden.new_zeros(hidden.shape) if dy is None else dy,)

    def hand_over(finished: dict[int, Span]) -> None:
        rows = {
            len(layers) - 1 - behind: sequences.rows_in(Span(sequences.steps - span.first - span.steps, span.steps))
            for behind, span in finished.items()
        }
        products = [input_gradient(layers[i], [weights[i]], slots[i], between, own) for i, own in rows.items()]
        backend.multiply(products, INPUT_GRADIENT, schedule.precision)
        for index, own in rows.items():
            call.dropped(between, index - 1, backend, own)

    states, rounds = _carried(call, final_gradients, x), _rounds(call, schedule.backward.chunks, hand_over)
    sums = scan(
        ScanArgs(sequences, weights, x, 0, states, states, given, tuple(saved.records), gradients=slots, rounds=rounds)
    )
    gradients = [LayerGradients(own, sums if sums is None else sums[:, index, None]) for index, own in enumerate(slots)]
    dx = x.new_empty(x.shape) if wants_dx else None
    if dx is not None:
        write_input_gradient(layers[0], weights[:1], slots[0], dx, backend)
    return (
        dx,
        [state.to(x.dtype) if want else None for state, want in zip(states, wants_initial, strict=True)],
        gradients,
    )
