"""Code generated from protos/replaysvc/v1. Run `make stubs` after changing the proto."""
