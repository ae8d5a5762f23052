"""Products outside the time loop."""
