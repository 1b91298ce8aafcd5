"""Config files as people save them."""

import math

import pytest

import replaysvc
from replaysvc import Mixture, Prioritized, SamplesPerInsert, SettingsError, Uniform
from replaysvc.core.settings import TableSettings
from replaysvc.core.units import parse_size
from replaysvc.engine.store import Engine
from replaysvc.server.config import apply_config, load_config
from tests.support.steps import write_steps

CLEAN = """\
# Café = 2 GB, as a comment
[tables.train]
capacity = 5000000
online = true
max_bytes = "256MiB"
mutable = ["dyn/deter", "enc"]
limiter = { ratio = 32, min_steps = 1000 }
fields = { image = ["uint8", [64, 64, 3]] }

[tables.train.selector]
kind = "mixture"
parts = [{ fraction = 0.5, kind = "uniform" }, { fraction = 0.5, kind = "prioritized", initial = inf }]

[tables."a = b, c"]
capacity = 10
selector = "uniform"
"""
SELECTOR = Mixture([(0.5, Uniform()), (0.5, Prioritized(initial=math.inf))])
EXPECTED = {
    "train": (
        TableSettings(
            5_000_000, 1024, True, SELECTOR, ("dyn/deter", "enc"), SamplesPerInsert(32, 1000), None, 256 << 20
        ),
        {"image": ("uint8", (64, 64, 3))},
    ),
    "a = b, c": (TableSettings(10), None),
}


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "replay.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(tmp_path / "replay.toml"))

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(load, encoding, newline):
    assert load(CLEAN.strip().replace("\n", newline).encode(encoding)) == EXPECTED


SPELLINGS = {
    "5000000": ["5e6", "5_000_000", "5000000.0", '"5e6"', '"5_000_000"'],
    '"256MiB"': ["256MiB", "256 MiB  # half", '"256 mib"', "'0.25GiB'", "0.25GiB", "268435456", "256Mi"],
    '"uniform"': ['"Uniform"', '"UNIFORM"', '"Uniform()"', "Uniform", "uniform()"],
    "true": ["True", '"true"', "TRUE"],
    '["dyn/deter", "enc"]': ["[enc, dyn/deter]", '[\n  "enc",\n  "dyn/deter",\n]'],
    "inf": ['"inf"', "Infinity"],
    "online = ": ["online =\N{NO-BREAK SPACE}", "\tonline="],
}


@pytest.mark.parametrize(("old", "new"), [(old, new) for old, news in SPELLINGS.items() for new in news])
def test_other_spellings_read_the_same(load, old, new):
    assert old in CLEAN
    assert load(CLEAN.replace(old, new)) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("capacity = 5", "capcity = 5", "table 'train'.*'capcity'.*Did you mean 'capacity'"),
        ("max_bytes", "Max-Bytes", "Did you mean 'max_bytes'"),
        ("fields", "feilds", "Did you mean 'fields'"),
        ("min_steps", "minsteps", "Did you mean 'min_steps'"),
        ("initial", "inital", "Did you mean 'initial'"),
        ('"prioritized"', "prioritised", "Did you mean 'prioritized'"),
        ('"uint8"', '"unit8"', "Did you mean 'uint8'"),
        ("[tables.", "[table.", "Did you mean 'tables'"),
        ("[tables.train]", 'listen = ":1"\n[tables.train]', "options are flags"),
        ("capacity = 10", "", "lack 'capacity'"),
        ("5000000", "5,000,000", "line 3.*5,000,000"),
        ("5000000", "5M", "capacity must be a whole number.*5M"),
        ("5000000", "0.5", "capacity must be a whole number"),
        ("5000000", "true", "capacity must be a whole number"),
        ("true", "yes", "online must be true or false"),
        ('"256MiB"', '"1,5 GB"', "max_bytes must be a size"),
        ("capacity = 10", "capacity = 10\ncapacity = 11", "line 16"),
        ("[tables.train]", "[tables]\ntrain2 = 1\n[tables.train]", r"as a section"),
    ],
)
def test_a_mistake_is_named_in_one_line(load, old, new, message):
    with pytest.raises(SettingsError, match=f"replay.toml.*{message}") as refusal:
        load(CLEAN.replace(old, new))
    assert "\n" not in str(refusal.value)


def test_a_name_in_another_encoding_is_not_guessed(load):
    with pytest.raises(SettingsError, match="UTF-8"):
        load('[tables."café"]\ncapacity = 1'.encode("cp1252"))


def test_an_empty_file_is_logged(load, caplog):
    assert load("") == {}
    assert "declares no tables" in caplog.text


def test_sizes_are_decimal_or_binary_as_written():
    sizes = {
        "256 MB": 256_000_000,
        "256MiB": 256 << 20,
        "1.5gb": 1_500_000_000,
        "2T": 2 * 10**12,
        "1e3": 1000,
    }
    assert {text: parse_size("size", text) for text in sizes} == sizes
    for text in ("", "MiB", "-1", "0", "1 MiB extra", "1e99 TB", "nan"):
        with pytest.raises(SettingsError, match="size"):
            parse_size("size", text)


def test_a_refused_config_changes_no_table(tmp_path, load):
    with replaysvc.open(tmp_path / "data") as store:
        for name in "ab":
            write_steps(store.create_table(name, 100), 0, 100)
    tables = load('[tables.a]\ncapacity = 1\n[tables.b]\ncapacity = 1\nfields = { x = ["bool", []] }')
    engine = Engine(str(tmp_path / "data"))
    engine.recover()
    with pytest.raises(SettingsError, match="fields of table 'b' cannot change"):
        apply_config(engine, tables)
    engine.close()
    with replaysvc.open(tmp_path / "data") as store:
        assert [len(store.table(name)) for name in "ab"] == [100, 100]
