"""What a table holds in memory, and the locks on it. The other parts of the engine act on this."""
