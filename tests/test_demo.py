"""The demo on a base install."""

import sys
import tempfile

import pytest

import replaysvc
from replaysvc import demo
from tests.support.server import run_cli


def test_the_built_in_game_runs_to_its_summary():
    result = run_cli("demo", "--game", "catch", "--seconds", "0.5")
    assert result.returncode == 0, result.stderr
    assert "batches/s of shape (16, 65, 64, 64, 3)" in result.stdout


def test_without_ale_py_only_the_default_game_is_replaced(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert demo._choose_game(None) == "catch"
    assert "Atari needs ale-py" in capsys.readouterr().out
    with pytest.raises(replaysvc.ReplayError, match="Atari needs ale-py"):
        demo._choose_game("pong")


def test_an_unusable_temporary_directory_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # even root cannot make a directory in it
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    monkeypatch.setattr(demo.signal, "signal", lambda *_: None)
    with pytest.raises(replaysvc.StorageError, match="TMPDIR") as failure:
        demo.run_demo("catch", 1, "127.0.0.1:0")
    assert str(tmp_path / "file") in str(failure.value)
