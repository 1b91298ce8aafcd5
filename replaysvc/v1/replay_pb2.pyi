from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TableRequest(_message.Message):
    __slots__ = ("table",)
    TABLE_FIELD_NUMBER: _ClassVar[int]
    table: str
    def __init__(self, table: _Optional[str] = ...) -> None: ...

class TableNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("name", "dtype", "shape", "column")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    column: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., column: _Optional[int] = ...) -> None: ...

class CreateTableRequest(_message.Message):
    __slots__ = ("table", "settings", "fields", "shards")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    settings: str
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    shards: int
    def __init__(self, table: _Optional[str] = ..., settings: _Optional[str] = ..., fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., shards: _Optional[int] = ...) -> None: ...

class ConfigureTableRequest(_message.Message):
    __slots__ = ("table", "settings", "shards")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    settings: str
    shards: int
    def __init__(self, table: _Optional[str] = ..., settings: _Optional[str] = ..., shards: _Optional[int] = ...) -> None: ...

class DeclareFieldsRequest(_message.Message):
    __slots__ = ("table", "fields")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    def __init__(self, table: _Optional[str] = ..., fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ("table", "table_id", "settings", "fields", "block_steps", "shards")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_STEPS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    table: str
    table_id: int
    settings: str
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    block_steps: int
    shards: int
    def __init__(self, table: _Optional[str] = ..., table_id: _Optional[int] = ..., settings: _Optional[str] = ..., fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., block_steps: _Optional[int] = ..., shards: _Optional[int] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ("number", "name")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    number: int
    name: str
    def __init__(self, number: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("start", "stop")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class StreamInfo(_message.Message):
    __slots__ = ("id", "worker", "live", "long_term", "open")
    ID_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    LONG_TERM_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    id: int
    worker: Worker
    live: _containers.RepeatedCompositeFieldContainer[Span]
    long_term: _containers.RepeatedCompositeFieldContainer[Span]
    open: bool
    def __init__(self, id: _Optional[int] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., live: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., long_term: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., open: bool = ...) -> None: ...

class Streams(_message.Message):
    __slots__ = ("streams",)
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    streams: _containers.RepeatedCompositeFieldContainer[StreamInfo]
    def __init__(self, streams: _Optional[_Iterable[_Union[StreamInfo, _Mapping]]] = ...) -> None: ...

class CountRequest(_message.Message):
    __slots__ = ("table", "length", "within_episode", "frame_stack")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    WITHIN_EPISODE_FIELD_NUMBER: _ClassVar[int]
    FRAME_STACK_FIELD_NUMBER: _ClassVar[int]
    table: str
    length: int
    within_episode: bool
    frame_stack: int
    def __init__(self, table: _Optional[str] = ..., length: _Optional[int] = ..., within_episode: bool = ..., frame_stack: _Optional[int] = ...) -> None: ...

class CountReply(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class OpenStream(_message.Message):
    __slots__ = ("table", "table_id", "token", "worker", "position", "unlimited")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    UNLIMITED_FIELD_NUMBER: _ClassVar[int]
    table: str
    table_id: int
    token: bytes
    worker: Worker
    position: int
    unlimited: bool
    def __init__(self, table: _Optional[str] = ..., table_id: _Optional[int] = ..., token: _Optional[bytes] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., position: _Optional[int] = ..., unlimited: bool = ...) -> None: ...

class WriteRequest(_message.Message):
    __slots__ = ("open", "start", "sync", "settle", "close", "allowance", "sizes", "checksum", "data")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    SETTLE_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    open: OpenStream
    start: int
    sync: bool
    settle: bool
    close: bool
    allowance: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    data: bytes
    def __init__(self, open: _Optional[_Union[OpenStream, _Mapping]] = ..., start: _Optional[int] = ..., sync: bool = ..., settle: bool = ..., close: bool = ..., allowance: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteReply(_message.Message):
    __slots__ = ("stream", "accepted", "durable", "window", "info")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    stream: int
    accepted: int
    durable: int
    window: int
    info: TableInfo
    def __init__(self, stream: _Optional[int] = ..., accepted: _Optional[int] = ..., durable: _Optional[int] = ..., window: _Optional[int] = ..., info: _Optional[_Union[TableInfo, _Mapping]] = ...) -> None: ...

class Draw(_message.Message):
    __slots__ = ("table", "batch_size", "evaluation", "seed", "beta", "wait_seconds", "plan")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    BETA_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    table: str
    batch_size: int
    evaluation: bool
    seed: _containers.RepeatedScalarFieldContainer[int]
    beta: float
    wait_seconds: float
    plan: Plan
    def __init__(self, table: _Optional[str] = ..., batch_size: _Optional[int] = ..., evaluation: bool = ..., seed: _Optional[_Iterable[int]] = ..., beta: _Optional[float] = ..., wait_seconds: _Optional[float] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("sources", "shares", "charge")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    CHARGE_FIELD_NUMBER: _ClassVar[int]
    sources: bytes
    shares: _containers.RepeatedScalarFieldContainer[float]
    charge: float
    def __init__(self, sources: _Optional[bytes] = ..., shares: _Optional[_Iterable[float]] = ..., charge: _Optional[float] = ...) -> None: ...

class MeasureRequest(_message.Message):
    __slots__ = ("draw", "length", "within_episode", "frame_stack", "needs_steps")
    DRAW_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    WITHIN_EPISODE_FIELD_NUMBER: _ClassVar[int]
    FRAME_STACK_FIELD_NUMBER: _ClassVar[int]
    NEEDS_STEPS_FIELD_NUMBER: _ClassVar[int]
    draw: Draw
    length: int
    within_episode: bool
    frame_stack: int
    needs_steps: int
    def __init__(self, draw: _Optional[_Union[Draw, _Mapping]] = ..., length: _Optional[int] = ..., within_episode: bool = ..., frame_stack: _Optional[int] = ..., needs_steps: _Optional[int] = ...) -> None: ...

class Measures(_message.Message):
    __slots__ = ("info", "counts", "masses", "ranks", "fresh", "steps", "inserted", "balance", "writers")
    INFO_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    MASSES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    FRESH_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    BALANCE_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    info: TableInfo
    counts: _containers.RepeatedScalarFieldContainer[int]
    masses: _containers.RepeatedScalarFieldContainer[float]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    fresh: int
    steps: int
    inserted: int
    balance: float
    writers: int
    def __init__(self, info: _Optional[_Union[TableInfo, _Mapping]] = ..., counts: _Optional[_Iterable[int]] = ..., masses: _Optional[_Iterable[float]] = ..., ranks: _Optional[_Iterable[int]] = ..., fresh: _Optional[int] = ..., steps: _Optional[int] = ..., inserted: _Optional[int] = ..., balance: _Optional[float] = ..., writers: _Optional[int] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("draw", "length", "context", "keys", "context_keys", "within_episode", "request_id")
    DRAW_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_KEYS_FIELD_NUMBER: _ClassVar[int]
    WITHIN_EPISODE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    draw: Draw
    length: int
    context: int
    keys: _containers.RepeatedScalarFieldContainer[str]
    context_keys: _containers.RepeatedScalarFieldContainer[str]
    within_episode: bool
    request_id: bytes
    def __init__(self, draw: _Optional[_Union[Draw, _Mapping]] = ..., length: _Optional[int] = ..., context: _Optional[int] = ..., keys: _Optional[_Iterable[str]] = ..., context_keys: _Optional[_Iterable[str]] = ..., within_episode: bool = ..., request_id: _Optional[bytes] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("table", "stream", "start", "stop", "keys")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    table: str
    stream: int
    start: int
    stop: int
    keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, table: _Optional[str] = ..., stream: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ..., keys: _Optional[_Iterable[str]] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("table_id", "step_ids", "probability", "weight", "online", "long_term")
    TABLE_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_IDS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    ONLINE_FIELD_NUMBER: _ClassVar[int]
    LONG_TERM_FIELD_NUMBER: _ClassVar[int]
    table_id: int
    step_ids: bytes
    probability: bytes
    weight: bytes
    online: bytes
    long_term: bytes
    def __init__(self, table_id: _Optional[int] = ..., step_ids: _Optional[bytes] = ..., probability: _Optional[bytes] = ..., weight: _Optional[bytes] = ..., online: _Optional[bytes] = ..., long_term: _Optional[bytes] = ...) -> None: ...

class ColumnRuns(_message.Message):
    __slots__ = ("column", "steps", "skip", "take")
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    column: int
    steps: int
    skip: _containers.RepeatedScalarFieldContainer[int]
    take: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, column: _Optional[int] = ..., steps: _Optional[int] = ..., skip: _Optional[_Iterable[int]] = ..., take: _Optional[_Iterable[int]] = ...) -> None: ...

class Windows(_message.Message):
    __slots__ = ("rows", "columns", "prefetch", "sizes", "checksum", "data")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PREFETCH_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    columns: _containers.RepeatedCompositeFieldContainer[ColumnRuns]
    prefetch: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    data: bytes
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., columns: _Optional[_Iterable[_Union[ColumnRuns, _Mapping]]] = ..., prefetch: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class TransitionsRequest(_message.Message):
    __slots__ = ("draw", "n_step", "gamma", "frame_stack", "obs_keys", "action_keys", "action_leads_to_row", "without_replacement")
    DRAW_FIELD_NUMBER: _ClassVar[int]
    N_STEP_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    FRAME_STACK_FIELD_NUMBER: _ClassVar[int]
    OBS_KEYS_FIELD_NUMBER: _ClassVar[int]
    ACTION_KEYS_FIELD_NUMBER: _ClassVar[int]
    ACTION_LEADS_TO_ROW_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    draw: Draw
    n_step: int
    gamma: float
    frame_stack: int
    obs_keys: _containers.RepeatedScalarFieldContainer[str]
    action_keys: _containers.RepeatedScalarFieldContainer[str]
    action_leads_to_row: bool
    without_replacement: bool
    def __init__(self, draw: _Optional[_Union[Draw, _Mapping]] = ..., n_step: _Optional[int] = ..., gamma: _Optional[float] = ..., frame_stack: _Optional[int] = ..., obs_keys: _Optional[_Iterable[str]] = ..., action_keys: _Optional[_Iterable[str]] = ..., action_leads_to_row: bool = ..., without_replacement: bool = ...) -> None: ...

class Transitions(_message.Message):
    __slots__ = ("rows", "reward", "discount", "terminated", "truncated", "frames", "sizes", "checksum", "data")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    DISCOUNT_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    rows: Rows
    reward: bytes
    discount: bytes
    terminated: bytes
    truncated: bytes
    frames: bytes
    sizes: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    data: bytes
    def __init__(self, rows: _Optional[_Union[Rows, _Mapping]] = ..., reward: _Optional[bytes] = ..., discount: _Optional[bytes] = ..., terminated: _Optional[bytes] = ..., truncated: _Optional[bytes] = ..., frames: _Optional[bytes] = ..., sizes: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ("table", "keys", "runs", "sync", "earlier_epoch", "sizes", "checksum", "data")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    EARLIER_EPOCH_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    table: str
    keys: _containers.RepeatedScalarFieldContainer[str]
    runs: bytes
    sync: bool
    earlier_epoch: int
    sizes: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    data: bytes
    def __init__(self, table: _Optional[str] = ..., keys: _Optional[_Iterable[str]] = ..., runs: _Optional[bytes] = ..., sync: bool = ..., earlier_epoch: _Optional[int] = ..., sizes: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class UpdateReply(_message.Message):
    __slots__ = ("epoch", "ticket", "durable", "earlier_durable")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    EARLIER_DURABLE_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    ticket: int
    durable: int
    earlier_durable: int
    def __init__(self, epoch: _Optional[int] = ..., ticket: _Optional[int] = ..., durable: _Optional[int] = ..., earlier_durable: _Optional[int] = ...) -> None: ...

class ImportPlan(_message.Message):
    __slots__ = ("token", "keep", "keys", "lengths")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    token: bytes
    keep: int
    keys: bytes
    lengths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token: _Optional[bytes] = ..., keep: _Optional[int] = ..., keys: _Optional[bytes] = ..., lengths: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanImportRequest(_message.Message):
    __slots__ = ("table", "plan")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    table: str
    plan: ImportPlan
    def __init__(self, table: _Optional[str] = ..., plan: _Optional[_Union[ImportPlan, _Mapping]] = ...) -> None: ...

class StreamState(_message.Message):
    __slots__ = ("id", "token", "worker", "first", "next", "closed")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    id: int
    token: bytes
    worker: Worker
    first: int
    next: int
    closed: bool
    def __init__(self, id: _Optional[int] = ..., token: _Optional[bytes] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., first: _Optional[int] = ..., next: _Optional[int] = ..., closed: bool = ...) -> None: ...

class Imports(_message.Message):
    __slots__ = ("plans", "streams")
    PLANS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    plans: _containers.RepeatedCompositeFieldContainer[ImportPlan]
    streams: _containers.RepeatedCompositeFieldContainer[StreamState]
    def __init__(self, plans: _Optional[_Iterable[_Union[ImportPlan, _Mapping]]] = ..., streams: _Optional[_Iterable[_Union[StreamState, _Mapping]]] = ...) -> None: ...

class CopyPart(_message.Message):
    __slots__ = ("info", "counters", "steps", "streams", "plans", "stream", "start", "ends_chunk", "damage", "last", "sizes", "checksum", "data")
    INFO_FIELD_NUMBER: _ClassVar[int]
    COUNTERS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ENDS_CHUNK_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    info: TableInfo
    counters: str
    steps: int
    streams: _containers.RepeatedCompositeFieldContainer[StreamState]
    plans: _containers.RepeatedCompositeFieldContainer[ImportPlan]
    stream: int
    start: int
    ends_chunk: bool
    damage: _containers.RepeatedScalarFieldContainer[str]
    last: bool
    sizes: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    data: bytes
    def __init__(self, info: _Optional[_Union[TableInfo, _Mapping]] = ..., counters: _Optional[str] = ..., steps: _Optional[int] = ..., streams: _Optional[_Iterable[_Union[StreamState, _Mapping]]] = ..., plans: _Optional[_Iterable[_Union[ImportPlan, _Mapping]]] = ..., stream: _Optional[int] = ..., start: _Optional[int] = ..., ends_chunk: bool = ..., damage: _Optional[_Iterable[str]] = ..., last: bool = ..., sizes: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
