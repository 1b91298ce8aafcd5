"""Lets pickles of release 0.1 load. They name each class by the module that it was in then."""

import importlib
import sys
import types
from typing import Any

_MOVED = {
    "batch": "client.read.batch",
    "client.remote": "client.transport.remote",
    "credentials": "protocol.credentials",
    "errors": "core.errors",
    "policies": "core.policies",
    "replay_buffer": "learners.replay_buffer",
    "returns": "learners.returns",
    "rollout": "learners.rollout",
    "schema": "core.schema",
    "settings": "core.settings",
    "transitions": "learners.transitions",
}


class _Forwarding(types.ModuleType):
    """It imports the real module only when a name is asked for, so that gRPC is not loaded in advance."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"replaysvc.{_MOVED[self.__name__.partition('.')[2]]}"), name)


def forward_old_modules() -> None:
    for old in _MOVED:
        parent, _, name = f"replaysvc.{old}".rpartition(".")
        setattr(
            sys.modules[parent],
            name,
            sys.modules.setdefault(f"{parent}.{name}", _Forwarding(f"{parent}.{name}")),
        )
