"""The options and parameters of a stack of layers, kept as `torch.nn` keeps them."""

from collections.abc import Collection
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ostinato.compat.internals import is_jit_tracing
from ostinato.errors import UnsupportedError
from ostinato.nn.lowering import dense_weights, sources_of
from ostinato.spec.network import Network
from ostinato.spec.options import OWN_OPTIONS
from ostinato.spec.storage import NO_OPTIONS, migrate_module, network_with, options_from, options_text


def _option(name: str) -> Any:
    def change(module: "StackModule", value: Any) -> None:
        module._options = options_text(options_from(module._options) | {name: value})

    return property(lambda module: options_from(module._options).get(name, OWN_OPTIONS[name]), change)


class StackModule(nn.RNNBase):
    """One without the options below has the attributes of its `torch.nn` namesake."""

    # The others are not attributes, since subclasses of `torch.nn`'s modules often have their own of those names.
    skip_input, cell_clip, clamp_nan = map(_option, ("skip_input", "cell_clip", "clamp_nan"))
    _options = NO_OPTIONS
    _bias_position = 3

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """As in `torch.nn`, and:

        bias: also "input" or "recurrent", for that bias alone.
        skip_input: layer 0 has no input matrix, and adds the input itself to every gate.
        cell_clip: (low, high) bounds on an LSTM's c where it is read. The returned c is not clipped.
        clamp_nan: the clip turns a NaN into `low`, instead of passing it on.
        reverse: every layer runs from a sequence's last step to its first.
        heads: the recurrent weights are block-diagonal, with this many blocks in each gate.
        recurrent_dropout: in training, drops units of h from the recurrent product, with one mask a sequence.
        zoneout: the probability that a unit keeps its states through a step of training.
        """
        options = options_text({name: kwargs.pop(name) for name in OWN_OPTIONS if name in kwargs})
        position = self._bias_position
        bias = args[position] if len(args) > position else kwargs.get("bias")
        if isinstance(bias, str) and len(args) > position:
            args = (*args[:position], True, *args[position + 1 :])
        elif isinstance(bias, str):
            kwargs["bias"] = True
        super().__init__(*args, **kwargs)
        if isinstance(bias, str):
            self.bias = bias  # type: ignore[assignment]
        if options != NO_OPTIONS:
            self._options = options
        if isinstance(bias, str) or options != NO_OPTIONS:
            network = self._network()
            self._keep_only(network.weight_shapes)
            if network.dense is not network:
                self._create_parameters(self.weight_hh_l0.device, self.weight_hh_l0.dtype)  # type: ignore[arg-type]

    def _create_parameters(self, device: Any, dtype: torch.dtype | None) -> None:
        """In place of those of `torch.nn`."""
        network = self._network()
        self._keep_only(())
        for name, shape in network.weight_shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
        self._flat_weights_names = list(network.weight_shapes)
        self._all_weights = [[key.name for key in own] for _, own in groupby(network.weight_keys, lambda key: key[1:])]
        self.reset_parameters()

    def _keep_only(self, names: Collection[str]) -> None:
        for name in set(self._parameters) - set(names):
            delattr(self, name)
        self._flat_weights_names = list(names)
        self._all_weights: list[list[str]] = [[name for name in own if name in names] for own in self._all_weights]

    def _network(self, all_states: bool = False) -> Network:
        return network_with(*self._network_arguments(all_states))

    def _extension(self) -> str:
        """An option that `torch.nn` lacks, in either mode, or an empty string."""
        return next(iter(options_from(self._options)), self._network().extension)

    @property
    def _network_mode(self) -> str:
        """A subclass of `torch.nn.LSTM` or `GRU` may have its own use for `mode`, which their forward never reads."""
        return self.mode

    def _network_arguments(self, all_states: bool = False) -> tuple[Any, ...]:
        sizes = (
            self.input_size,
            self.hidden_size,
            int(self.num_layers),
            self.bias,
            self.bidirectional,
            int(self.proj_size),
        )
        return self._options, self._network_mode, *sizes, self.training, all_states

    def extra_repr(self) -> str:
        options = (f"{name}={value}" for name, value in options_from(self._options).items())
        return ", ".join([super().extra_repr(), *options])

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each parameter where it is."""

    # torch.nn keeps a second list of the weights. It would hold on to the tensors of a parametrization or of
    # `functional_call`, which breaks `deepcopy` and export, so here it is made on demand.
    @property
    def _flat_weights(self) -> Any:
        weights: Any = [getattr(self, name, None) for name in self._flat_weights_names]
        if is_jit_tracing():  # then torch.nn's forward reads them, and it has no heads
            weights = dense_weights(weights, sources_of(self._network()), weights[0])
        return tuple(weights)  # so that a write to it raises

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        for name, weight in zip(self._flat_weights_names, weights, strict=False):
            if weight is not getattr(self, name, None) and not is_parametrized(self, name):
                raise UnsupportedError(f"ostinato reads each weight by name: assign to {name}, not to _flat_weights")

    def __setattr__(self, name: str, value: Any) -> None:
        super(nn.RNNBase, self).__setattr__(name, value)  # RNNBase only writes to its list

    def _init_flat_weights(self) -> None:
        vars(self).update(_flat_weights=[], _flat_weight_refs=[])

    def _weights_have_changed(self) -> bool:
        return False

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrate_module(state)
        super().__setstate__(state)
        self._init_flat_weights()
