"""The gRPC server: the service, access control, health and the config file."""
