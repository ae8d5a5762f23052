"""Exceptions that cross the package's layers."""


class UnsupportedError(RuntimeError):
    """A forced algorithm cannot serve the call."""


class DoesNotFitError(RuntimeError):
    """A compiled kernel needs more than the device has. The engine then takes the next plan."""


class NotResidentError(DoesNotFitError):
    """The context cannot hold at once all the blocks that wait for each other."""
