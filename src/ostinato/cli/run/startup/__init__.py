"""The folder that `ostinato run` puts first on `PYTHONPATH`."""
