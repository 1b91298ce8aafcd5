"""Which windows: the index, the selectors, the queues, the limiter and the reservoir. No files."""
