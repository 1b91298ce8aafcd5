"""From a draw to a batch: requests, prefetching and decoding."""
