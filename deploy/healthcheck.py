"""The image's health check: exits with 0 once the server has finished recovery."""

import os
import sys

import grpc

# The two messages are so small that their bytes are simpler than their classes.
WHOLE_SERVER = b""  # a HealthCheckRequest that names no service
SERVING = b"\x08\x01"  # a HealthCheckResponse whose field 1, the status, is 1

host, _, port = os.environ["REPLAYSVC_HEALTH"].rpartition(":")
address = f"{'localhost' if host in ('', '0.0.0.0', '[::]') else host}:{port}"
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        reply = channel.unary_unary("/grpc.health.v1.Health/Check")(WHOLE_SERVER, timeout=5)
    except grpc.RpcError as error:
        sys.exit(f"No answer from {address}: {error.details()}")
if reply != SERVING:
    sys.exit("The server is recovering or stopping.")
