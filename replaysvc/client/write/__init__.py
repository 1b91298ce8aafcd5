"""From `add` and `update` until the server has made them durable."""
