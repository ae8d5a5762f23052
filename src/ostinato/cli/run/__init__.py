"""`ostinato run`."""
