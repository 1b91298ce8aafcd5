"""A client that knows only the proto can use the server, and cannot harm it."""

import json
import zlib

import numpy as np
import pytest
import zstandard

import replaysvc
from replaysvc.core import limits
from replaysvc.v1 import replay_pb2 as pb
from tests.support.raw import METHODS, RawClient, decode_run, open_channel, opening, part, with_payload
from tests.support.steps import check_streams, write_steps
from tests.support.waiting import wait_until

ROW = bytes(range(8))


@pytest.fixture
def raw(shared_server):
    with open_channel(shared_server.address) as channel:
        yield RawClient(channel)


@pytest.fixture
def connected(shared_server):
    """Afterwards the server must have met nothing that it did not expect."""
    logged = len(shared_server.log)
    with replaysvc.connect(shared_server.address, timeout=60) as store:
        yield store
        for name in store.tables():
            store.delete_table(name)
    assert "Traceback" not in shared_server.log[logged:]


@pytest.fixture
def table(connected):
    return connected.create_table("t", 1000, mutable=["x"], fields={"x": ("uint8", (8,))})


def test_writing_and_sampling_by_the_comments_of_the_proto(raw, connected):
    t = np.arange(100)
    steps = {
        "image": (t[:, None] + np.arange(60_000) // 7).astype("u1"),
        "noise": np.random.default_rng(0).integers(0, 256, (100, 9000), "u1"),
        "latent": (t[:, None] + np.arange(512) % 2).astype("<f4"),
        "t": t.astype("<i8")[:, None],
        "reward": (t / 3).astype("<f4")[:, None],
    }
    fields = [pb.Field(name=name, dtype=a.dtype.name, shape=a.shape[1:]) for name, a in steps.items()]
    create = pb.CreateTableRequest(table="t", settings=json.dumps({"capacity": 1000}), fields=fields)
    (info,) = raw.call("CreateTable", create)
    columns = [
        np.hstack([steps[field.name].view("u1") for field in info.fields if field.column == column])
        for column in sorted({field.column for field in info.fields})
    ]
    size = info.block_steps - 3  # blocks need not line up with the server's
    blocks = [rows[start : start + size] for start in range(0, 100, size) for rows in columns]
    payload = [
        part(zstandard.compress(rows.tobytes()), len(rows), 1) if n % 3 else part(rows.tobytes(), len(rows))
        for n, rows in enumerate(blocks)
    ]
    data = b"".join(payload)
    first = pb.WriteRequest(
        sizes=map(len, payload), data=data[:999], checksum=zlib.crc32(data[:999]), close=True
    )
    _, reply = raw.call("Write", opening("t"), first, pb.WriteRequest(data=data[999:]))
    assert (reply.accepted, reply.durable) == (100, 100)
    ours = connected.table("t").read(reply.stream, 0, 100)
    assert all(np.array_equal(ours[name], array) for name, array in steps.items())

    request = pb.SampleRequest(draw=pb.Draw(table="t", batch_size=16, seed=[1]), length=40)
    windows, *more = raw.call("Sample", request)
    assert more and all(zlib.crc32(message.data) == message.checksum for message in (windows, *more))
    data, ends = b"".join(message.data for message in (windows, *more)), np.cumsum(windows.sizes)
    runs = (data[end - size : end] for size, end in zip(windows.sizes, ends, strict=True))
    starts = [
        int.from_bytes(windows.rows.step_ids[20 * row + 15 : 20 * row + 20], "big") for row in range(16)
    ]
    assert len(windows.columns) == len(columns)
    for sent in windows.columns:
        rows = columns[sent.column]
        taken = [
            np.frombuffer(decode_run(next(runs)), "u1").reshape(-1, rows.shape[1])[skip : skip + take]
            for skip, take in zip(sent.skip, sent.take, strict=True)
        ]
        assert np.array_equal(np.vstack(taken), np.vstack([rows[start : start + 40] for start in starts]))


def bad_parts():
    frame = zstandard.compress(ROW * 4)
    unsized = zstandard.ZstdCompressor(write_content_size=False).compress(ROW * 4)
    terabyte = zstandard.FRAME_HEADER + b"\xe0" + (1 << 40).to_bytes(8, "little") + b"\x0b\0\0x"
    return {
        "no header": b"abc",
        "no rows": part(b"", 0),
        "too many rows": part(ROW * 33, 33),
        "short rows": part(ROW[:7], 1),
        "long rows": part(ROW * 2, 1),
        "wrong stated size": part(ROW, 1, size=2**32 - 1),
        "unknown encoding": part(ROW, 1, 4),
        "not halved": part(ROW, 1, 2),
        "not zstd": part(ROW, 1, 1),
        "cut frame": part(frame[:-2], 4, 1),
        "two frames": part(frame + frame, 4, 1),
        "frame of other rows": part(frame, 3, 1),
        "frame with no size": part(unsized, 4, 1),
        "frame that states a terabyte": part(terabyte, 4, 1),
        "bomb": part(zstandard.compress(bytes(1 << 24)), 32, 1),
    }


def test_a_bad_part_is_refused_with_all_of_its_request(raw, table):
    with table.writer() as bystander:
        bystander.add({"x": np.zeros(8, np.uint8)})
        bystander.flush()
        step_id = table.sample(1, 1).step_ids.tobytes()
        for name, bad in bad_parts().items():
            write = with_payload(pb.WriteRequest(), [part(ROW, 1), bad])
            assert raw.refusal("Write", opening("t"), write)[0] == "InvalidRequest", name
            update = pb.UpdateRequest(table="t", keys=["x"], runs=step_id * 2)
            with_payload(update, [b"", b"", part(ROW, 1), bad])
            assert raw.refusal("Update", update)[0] == "InvalidRequest", name
        bystander.add({"x": np.zeros(8, np.uint8)})
    assert len(table) == 2 and not table.sample(1, 2)["x"].any()


def test_a_bad_or_cut_upload_stores_nothing(raw, table):
    good, write = part(ROW, 1), pb.WriteRequest
    padding = write(data=b"x").SerializeToString() + b"\xa2\x06\x80\x80\xc0\x03" + bytes(7 << 20)
    cases = [
        ("longer than", write(sizes=[16], data=good + b"x")),
        ("longer than", write(data=good)),
        ("shorter than", write(sizes=[16, 16], data=good), write(close=True)),
        ("middle of a payload", write(sizes=[16, 16], data=good + good[:9], close=True)),
        ("checksum", write(sizes=[16], data=good, checksum=zlib.crc32(good) ^ 1)),
        ("limit is 134217728", write(sizes=[2**32 - 1])),
        ("limit is 524288", write(sizes=[0] * (limits.PAYLOAD_PARTS + 1))),
        ("too little of it", write(sizes=[1000]), *[padding] * 40),
        ("the stream is at 0", write(start=5, sizes=[16], data=good)),
        ("first request opens", opening("t")),
        ("not a valid WriteRequest", b"\xff\xff\xff"),
        ("larger than max", write(sizes=[9 << 20], data=bytes(9 << 20))),
    ]
    for message, *requests in cases:
        assert message in raw.refusal("Write", opening("t"), *requests)[1]
    for first in (write(), opening("t", token=b"short"), opening("t", position=2**63)):
        assert raw.refusal("Write", first)[0] == "InvalidRequest"

    frames, replies = raw.hold("Write")
    frames.put(opening("t").SerializeToString())
    next(replies)
    frames.put(write(sizes=[16, 16], data=good).SerializeToString())
    assert table.stats()["writers"] >= 1  # and the stalled upload holds no lock
    replies.cancel()
    wait_until(lambda: not table.stats()["writers"])
    assert (table.stats()["inserted"], table.streams()) == (0, [])


def test_resent_steps_are_skipped(raw, table):
    first, rows = opening("t"), [bytes([n]) * 8 for n in range(5)]
    raw.call("Write", first, with_payload(pb.WriteRequest(), [part(b"".join(rows[:3]), 3)]))
    again = with_payload(pb.WriteRequest(start=1), [part(b"".join(rows[1:]), 4)])
    assert [reply.accepted for reply in raw.call("Write", first, again)] == [3, 5]
    assert table.sample(1, 5)["x"][0, :, 0].tolist() == [0, 1, 2, 3, 4]


def test_bad_fields_and_settings_make_no_table(raw, connected):
    def create(settings='{"capacity": 1}', fields=(), table="t"):
        return raw.refusal(
            "CreateTable", pb.CreateTableRequest(table=table, settings=settings, fields=fields)
        )[0]

    for dtype in ("object", "O", "U4", "V8", "datetime64[s]", "f4,f4", "(2,)f4", "(" * 100_000, "", "a"):
        assert create(fields=[pb.Field(name="x", dtype=dtype)]) == "SchemaError", dtype
    for shape in ([2**64 - 1], [2**26, 2**26], [0, 2**26, 2**26, 2**26], [1] * 17):
        assert create(fields=[pb.Field(name="x", dtype="uint8", shape=shape)]) == "SchemaError", shape
    for names in (["x", "x"], [""], ["x" * 257], map(str, range(1025))):
        assert create(fields=[pb.Field(name=name, dtype="uint8") for name in names]) == "SchemaError"
    exponent = {"capacity": 1, "selector": {"kind": "recency", "exponent": 10**400}}
    for settings in ("", "[]", "{}", "[" * 100_000, '{"capacity": NaN}', "9" * 5000, json.dumps(exponent)):
        assert create(settings) == "SettingsError", settings[:40]
    assert create(table="") == create(table="x" * 1_000_000) == "InvalidRequest"
    assert connected.tables() == []


def test_every_call_refuses_bytes_that_are_no_message(raw, connected):
    table = connected.create_table("train", 100)
    write_steps(table, 0, 10)
    for method in METHODS:
        assert raw.refusal(method, b"\x0a\x7fshort")[0] == "InvalidRequest", method
    assert check_streams(table) == [(0, 0, 10)]
