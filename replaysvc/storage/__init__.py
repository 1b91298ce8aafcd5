"""Bytes on disk: segments, patches, the manifest and the log. No gRPC and no sampling."""
