"""Measures replaysvc beside other replay buffers. Run `python -m benchmarks --help`."""
