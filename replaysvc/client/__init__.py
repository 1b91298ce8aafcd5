"""Stores, tables and writers, over a gRPC or an in-process transport."""
