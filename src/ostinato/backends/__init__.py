"""What runs a layer. `interface` says what the engine asks of a back end, and `registry` finds one for a device."""
