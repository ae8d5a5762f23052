"""`ostinato check`."""
