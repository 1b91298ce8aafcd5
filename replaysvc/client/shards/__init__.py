"""Several independent servers as one store. All the coordination is here, in the client."""
