"""Tables: joins storage and sampling, and owns the locks. No gRPC."""
