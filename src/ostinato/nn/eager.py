"""An eager call, from its tensors to its results. The modules and `ostinato.enable` share this."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ostinato.compat.dynamo import untraced
from ostinato.compat.internals import is_symbolic, is_transformed
from ostinato.engine import checks
from ostinato.engine.call import Call, needs_gradients
from ostinato.engine.checks import ArgumentError
from ostinato.engine.choice import chosen
from ostinato.engine.run import run, run_addressable
from ostinato.integrations.transforms import run_transformed
from ostinato.nn import packed
from ostinato.nn.call_cache import CALLS, can_remember, remember, signature_of, with_masks
from ostinato.nn.heads import as_heads, joined_heads
from ostinato.nn.lowering import by_step, dense_weights, sources_of, with_mask_states, without_mask_states
from ostinato.nn.serving import eager_schedule
from ostinato.nn.watching import WATCHERS, show
from ostinato.spec.network import Network
from ostinato.spec.sequences import Sequences

# By how many elements a batch-first output must exceed the input, for a copy of the input to repay the long host path.
LEAST_SAVING = 2**23


class Settings(NamedTuple):
    """What decides a call, beside its tensors."""

    network: Network
    is_cell: bool = False
    batch_first: bool = False
    dropout: float = 0.0


class Checked(NamedTuple):
    """As the engine takes them."""

    call: Call
    x: Tensor
    initial: list[Any]
    weights: list[Tensor]


def prepare(
    settings: Settings, input: Any, initial: list[Any], weights: list[Any], lengths: Any = None, resets: Any = None
) -> tuple[Any, Checked]:
    """The engine's function for a call, which is `run_addressable` if the call was cached, and its arguments."""
    is_packed = type(input) is PackedSequence and lengths is None and resets is None
    if is_packed and (shortcut := packed.find_shortcut(settings, input, initial, weights)):
        return shortcut[0], Checked(shortcut[1], input.data, shortcut[2], weights)
    x = input.data if is_packed else input
    signature = signature_of((settings, lengths is None, resets is None, is_packed), x, initial + weights)
    if call := CALLS.get(signature):
        if lengths is not None or resets is not None:
            call = with_masks(call, input, lengths, resets)
        return run_addressable, Checked(call, input, initial, weights)
    network, transformed = settings.network, is_transformed() or (not settings.is_cell and is_symbolic(input))
    found = checked(settings, input, initial, weights, lengths, resets, transformed)
    is_plain = found.x is x and network.dense is network and not network.step.mask_probability("call")
    if is_plain and can_remember(signature, found.call):
        if is_packed:
            packed.add_shortcut(settings, found.call, input, initial, weights)
        else:
            remember(signature, found.call)
    return run_transformed if transformed else run, found


def finish(settings: Settings, input: Any, runner: Any, found: Checked) -> tuple[Any, list[Tensor]]:
    """Run a prepared call. The output and the final states are as `torch.nn` returns them."""
    network, call = settings.network, found.call
    if WATCHERS:
        show(call)
    output, *states = runner(*found)
    if runner is not run_addressable and network.step.mask_probability("call"):
        states = without_mask_states(states)
    if call.schedule.network.directions > network.directions:
        states = joined_heads(states, isinstance(input, PackedSequence) or input.dim() == 3)
    if network.all_states:
        states = [_history_by_step(history, call) for history in states]
    if isinstance(input, PackedSequence):
        output = PackedSequence._make((output, *input[1:]))
        if input.unsorted_indices is not None:
            states = [state.index_select(-2, input.unsorted_indices) for state in states]
    elif settings.batch_first and output.dim() == 3:
        output = as_in_torch(output) if call.sequences.batch_major else output.transpose(0, 1)
    return output, states


def checked(
    settings: Settings,
    input: Any,
    initial: list[Any],
    weights: list[Any],
    lengths: Any = None,
    resets: Any = None,
    transformed: bool = False,
) -> Checked:
    network = settings.network
    state_shape: tuple[int, ...]
    if settings.is_cell:
        x, initial, weights = checks.check_tensors(input, initial, weights, (1, 2), network)
        checks.check_states(initial, state_shape := x.shape[:-1], x, network)
        sequences = Sequences.padded(1, state_shape[0] if state_shape else 1, False)
    elif isinstance(input, PackedSequence):
        if lengths is not None or resets is not None:
            raise ArgumentError("a PackedSequence cannot be combined with lengths or resets")
        x, initial, weights = checks.check_tensors(input.data, initial, weights, (2,), network)
        sequences = packed.sequences_of(input)
        state_shape = (network.num_layers * network.directions, sequences.batch)
        checks.check_states(initial, state_shape, x, network)
    else:
        x, initial, weights = checks.check_tensors(input, initial, weights, (2, 3), network)
        batch_major = settings.batch_first and x.dim() == 3
        sequences, state_shape = checks.checked_batch(
            network, x, initial, lengths, resets, batch_major, not transformed
        )
        # Transforms take only time-major data.
        if batch_major and (transformed or _is_cheaper_time_major(x, weights, network)):
            x, resets = x.transpose(0, 1), None if resets is None else sequences.resets.T.contiguous()  # type: ignore[union-attr]
            sequences = Sequences.padded(sequences.steps, sequences.batch, False, sequences.lengths, resets)
    if masked := network.step.mask_probability("call"):
        initial = with_mask_states(initial, (*state_shape, network.hidden_size), x, masked)
    initial = packed.in_sorted_order(initial, sequences)
    facts = transformed, settings.is_cell
    schedule = eager_schedule(network.dense, sequences, x, initial, weights, *facts)
    if schedule.recomputes and settings.dropout:
        with chosen(schedule.choice.saving_all):
            usual = eager_schedule(network.dense, sequences, x, initial, weights, *facts)
        # PyTorch's masks cannot be drawn in pieces, and a checkpoint's other run would not draw ours.
        schedule = usual if usual.route.is_native else schedule
    call = Call(schedule, sequences, state_shape, settings.dropout, not settings.is_cell)
    if network.dense is network:
        return Checked(call, x, initial, weights)
    found = None if transformed else as_heads(network, call, x, initial, weights)
    return Checked(*found or (call, x, initial, dense_weights(weights, sources_of(network), x)))


@untraced
def as_in_torch(output: Tensor) -> Tensor:
    """A batch-first output, lying time-major as that of `torch.nn` does. Callers of `view` rely on that."""
    if output.dim() != 3 or 1 in (shape := output.shape)[:2] or not output.is_contiguous():
        return output
    return output.new_empty_strided(shape, (shape[2], shape[0] * shape[2], 1)).copy_(output)  # one node for autograd


def _is_cheaper_time_major(x: Tensor, weights: list[Tensor], network: Network) -> bool:
    """The scans lay y out as x is, so one of them must be copied. A copy of x would mostly need one of dy too."""
    saving = x.shape[0] * x.shape[1] * (network.output_size - network.input_size)
    return not x.is_contiguous() or (saving > LEAST_SAVING and not needs_gradients((x, *weights)))


def _history_by_step(history: Tensor, call: Call) -> Tensor:
    sequences = call.sequences
    if sequences.offsets is not None:
        grid = history.new_zeros(sequences.steps, sequences.batch, len(history), history.shape[-1])
        history = grid.index_put(sequences.coordinates(history.device), history.transpose(0, 1)).movedim(2, 0)
    return by_step(history, call.schedule.network.directions, sequences.batch_major)
