"""An experience replay service for reinforcement learning that keeps its steps on disk."""

from replaysvc.batch import Batch
from replaysvc.client.batches import Batches
from replaysvc.client.store import Store, connect, open
from replaysvc.client.table import StreamInfo, Table
from replaysvc.client.writer import Writer
from replaysvc.credentials import TLS
from replaysvc.errors import (
    AccessDenied,
    Closed,
    InvalidRequest,
    NotEnoughData,
    ReplayError,
    SchemaError,
    SettingsError,
    StorageError,
    StorageFull,
    TableNotFound,
    Unavailable,
    WriteTimeout,
)
from replaysvc.policies import Fifo, Mixture, Prioritized, Recency, Reservoir, SamplesPerInsert, Uniform
from replaysvc.replay_buffer import ReplayBuffer
from replaysvc.returns import gae
from replaysvc.rollout import Rollout, RolloutBuffer
from replaysvc.transitions import Transitions

__version__ = "0.1.0"

__all__ = [
    "TLS",
    "AccessDenied",
    "Batch",
    "Batches",
    "Closed",
    "Fifo",
    "InvalidRequest",
    "Mixture",
    "NotEnoughData",
    "Prioritized",
    "Recency",
    "ReplayBuffer",
    "ReplayError",
    "Reservoir",
    "Rollout",
    "RolloutBuffer",
    "SamplesPerInsert",
    "SchemaError",
    "SettingsError",
    "StorageError",
    "StorageFull",
    "Store",
    "StreamInfo",
    "Table",
    "TableNotFound",
    "Transitions",
    "Unavailable",
    "Uniform",
    "WriteTimeout",
    "Writer",
    "connect",
    "gae",
    "open",
]
