"""The compiler behind `ostinato.Scan`: from a user's step to hoisted operations and a scan."""
