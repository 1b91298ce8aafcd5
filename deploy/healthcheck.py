"""The image's health check: exits with 0 once the server has finished recovery."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

host, _, port = os.environ["REPLAYSVC_HEALTH"].rpartition(":")
address = f"{'localhost' if host in ('', '0.0.0.0', '[::]') else host}:{port}"
with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5).status
    except grpc.RpcError as error:
        sys.exit(f"No answer from {address}: {error.details()}")
if status != health_pb2.HealthCheckResponse.SERVING:
    sys.exit("The server is recovering or stopping.")
