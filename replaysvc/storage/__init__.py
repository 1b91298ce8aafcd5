"""Bytes on disk: chunk files, patches and the log. No gRPC and no sampling."""
