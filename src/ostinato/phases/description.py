"""A network as the three phases and the flat layouts take it: cuDNN's and MIOpen's RNN descriptor."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal

from torch import Tensor, nn

from ostinato.engine.checks import ArgumentError, require_tensor
from ostinato.nn.stack import StackModule
from ostinato.spec.network import CELLS, Bias, Network
from ostinato.spec.options import OWN_OPTIONS, clip_bounds, network_for, own_options
from ostinato.spec.storage import options_from

CellName = Literal["lstm", "gru", "tanh", "relu"]
MODES = {cell.name: mode for mode, cell in CELLS.items()}


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


@dataclass(frozen=True)
class Description:
    """A stack of layers without its weights. Apart from `cell`, the fields are the modules' arguments."""

    cell: CellName
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: KW_ONLY
    bias: Bias = True
    dropout: float = 0.0
    bidirectional: bool = False
    proj_size: int = 0
    skip_input: bool = False
    cell_clip: tuple[float, float] | None = None
    clamp_nan: bool = False

    def __post_init__(self) -> None:
        if self.cell not in MODES:
            raise ArgumentError(f"cell must be one of {', '.join(map(repr, MODES))}, got {self.cell!r}")
        for name, least in {"input_size": 1, "hidden_size": 1, "num_layers": 1, "proj_size": 0}.items():
            object.__setattr__(self, name, checked_count(name, getattr(self, name), least))
        if self.proj_size and (self.cell != "lstm" or self.proj_size >= self.hidden_size):
            raise ArgumentError(f"proj_size={self.proj_size} needs an LSTM with a larger hidden_size")
        for name in ("bidirectional", "skip_input", "clamp_nan"):
            if getattr(self, name) not in (False, True):
                raise ArgumentError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if not isinstance(self.dropout, Real) or not 0 <= self.dropout <= 1:
            raise ArgumentError(f"dropout must be a number between 0 and 1, got {self.dropout!r}")
        if self.cell_clip is not None:
            object.__setattr__(self, "cell_clip", clip_bounds(self.cell_clip))
        self.network  # noqa: B018 (it checks the remaining options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({field.name: state[field.name] for field in fields(self)})  # and not a stored network

    @classmethod
    def of(cls, module: nn.Module) -> "Description":
        """The description of an LSTM, GRU or RNN, whether ours or `torch.nn`'s."""
        mode = getattr(module, "mode", "")  # a subclass of LSTM or GRU may have its own use for it
        mode = "LSTM" if isinstance(module, nn.LSTM) else "GRU" if isinstance(module, nn.GRU) else mode
        if not isinstance(module, nn.RNNBase) or mode not in CELLS:
            raise TypeError(f"module must be an LSTM, GRU or RNN, got {type(module).__name__}")
        options = {field.name: getattr(module, field.name, field.default) for field in fields(cls)}
        if isinstance(module, StackModule) and (lacking := options_from(module._options).keys() - options.keys()):
            raise ArgumentError(f"cuDNN and MIOpen have no {min(lacking)}")
        return cls(**options | {"cell": CELLS[mode].name})  # type: ignore[arg-type]

    @cached_property
    def network(self) -> Network:
        """The engine's form."""
        sizes = self.input_size, self.hidden_size, self.num_layers, self.bias, self.bidirectional, self.proj_size
        options = own_options({name: getattr(self, name) for name in OWN_OPTIONS if hasattr(self, name)})
        return network_for(MODES[self.cell], *sizes, **options)

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight's shape, by its `state_dict` name."""
        return dict(self.network.weight_shapes)

    def state_shapes(self, batch: int) -> list[tuple[int, int, int]]:
        """The shape of h and, for an LSTM, of c."""
        network = self.network
        return [(self.num_layers * network.directions, batch, size) for size in network.state_sizes]


def listed_weights(argument: str, weights: Mapping[str, Tensor], network: Network) -> list[Tensor]:
    """A mapping's tensors in the network's order. It must have exactly the network's names."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"{argument} must map state_dict names to tensors, got {type(weights).__name__}")
    names = network.weight_shapes
    if weights.keys() != names.keys():
        missing, unexpected = [n for n in names if n not in weights], [n for n in weights if n not in names]
        raise ArgumentError(f"{argument} does not fit the network: missing {missing}, unexpected {unexpected}")
    for name in names:
        require_tensor(name, weights[name])
    return [weights[name] for name in names]


def require_description(description: object) -> None:
    if not isinstance(description, Description):
        raise TypeError(f"description must be a Description, got {type(description).__name__}")
