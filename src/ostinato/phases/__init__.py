"""Forward, backward data and backward weights as three calls without autograd, as in cuDNN and MIOpen.

>>> network = Description("lstm", input_size=8, hidden_size=16)
>>> weights = {name: torch.randn(shape) for name, shape in network.weight_shapes.items()}
>>> outputs = forward(network, weights, torch.randn(5, 3, 8), training=True)
>>> gradients = backward_data(outputs.reserve, torch.ones_like(outputs.y))
>>> weight_gradients = backward_weights(gradients.workspace)
"""

import sys

from ostinato.phases.batches import DataLayout
from ostinato.phases.calls import DataGradients, Outputs, Reserve, Workspace, backward_data, backward_weights, forward
from ostinato.phases.description import Description
from ostinato.phases.flat import WeightLayout, flatten_weights, unflatten_weights
from ostinato.phases.sizing import Bytes, bytes_needed
from ostinato.spec import network

__all__ = [
    "Bytes",
    "DataGradients",
    "DataLayout",
    "Description",
    "Outputs",
    "Reserve",
    "WeightLayout",
    "Workspace",
    "backward_data",
    "backward_weights",
    "bytes_needed",
    "flatten_weights",
    "forward",
    "unflatten_weights",
]

# Where the pickles of release 0.1.0 look for `Description`, its network and `Bytes`.
sys.modules.update({"ostinato.interop": sys.modules[__name__], "ostinato.network": network})
sys.modules.update({f"ostinato.interop.{name}": sys.modules[__name__] for name in ("description", "sizing")})
