"""The float64 oracle and the accuracy rule."""
