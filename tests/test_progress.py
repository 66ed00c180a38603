"""A long capture is told of, in a way that suits where stderr goes. The backend here waits until it has been."""

import io
import logging
import threading

import pytest
import torch
from kit import mlp

import ampfx
from ampfx import _progress


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def write(self, text):
        self.written.set()
        return super().write(text)


def told(monkeypatch, *, is_terminal, patience=0.0, waits=20.0):
    stream = Stream(is_terminal)
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(_progress.LOGGER, "handlers", [logging.StreamHandler(stream)])
    monkeypatch.setattr(_progress, "PATIENCE", patience)
    monkeypatch.setattr(_progress._Wait, "ended", -1e9)
    model = ampfx.transform(mlp(), backend=lambda graph, inputs: (stream.written.wait(waits), graph.forward)[1])[0]
    for rows in (2, 3):
        model(torch.ones(rows, 8))
    return stream.getvalue()


def test_a_terminal_gets_a_line_that_goes_again(monkeypatch):
    text = told(monkeypatch, is_terminal=True)
    assert text.startswith("\rampfx: capturing and compiling Sequential, ")
    assert "\n" not in text
    assert not text.split("\r")[-2].strip()


def test_a_log_gets_one_line(monkeypatch):
    assert told(monkeypatch, is_terminal=False).splitlines() == [
        "ampfx: capturing and compiling Sequential. Later calls reuse the result."
    ]


@pytest.mark.parametrize("is_turned_off", [True, False])
def test_a_short_wait_and_a_quiet_logger_give_nothing(is_turned_off, monkeypatch):
    _progress.LOGGER.setLevel(logging.ERROR if is_turned_off else logging.NOTSET)
    try:
        assert not told(monkeypatch, is_terminal=True, patience=0.0 if is_turned_off else 1e3, waits=0.5)
    finally:
        _progress.LOGGER.setLevel(logging.NOTSET)
