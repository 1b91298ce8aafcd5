"""How a client reaches an engine: over gRPC, or in its own process."""
