"""The full-buffer benchmark's arithmetic, on made-up clocks."""

import io
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import dqn_atari
from benchmarks import full_buffer, quick_fill


@pytest.mark.parametrize(("true_ratio", "shown"), [(1, "1.000"), (0.9, "0.900")])
def test_a_machine_that_slows_down_does_not_bias_the_ratio(true_ratio, shown):
    speeds = (100 * 0.98**turn for turn in itertools.count())
    trainers = [SimpleNamespace(take_turn=lambda factor=factor: factor * next(speeds)) for factor in (1, true_ratio)]
    first, second = full_buffer.rates_in_turn(trainers, rounds=10)
    assert full_buffer.relative_speed(second, first).startswith(f"{shown} (")


def test_a_turn_counts_its_own_steps_and_not_the_fill_or_the_wait(monkeypatch, capsys):
    envs, clock = dqn_atari.make_envs(dqn_atari.Args()), SimpleNamespace(now=0)

    class SlowInput(io.StringIO):
        def readline(self):
            clock.now += 1000

    monkeypatch.setattr(quick_fill, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr("sys.stdin", SlowInput())
    timed = quick_fill.TakingTurns(envs, untimed=16)
    timed.reset()
    for _ in range((16 + 3 * quick_fill.TURN_STEPS) // 8):
        clock.now += 8  # a second a step
        timed.step(np.zeros(8, np.int64))
    timed.close()
    turns = [float(line.removeprefix(quick_fill.TURN_PREFIX)) for line in capsys.readouterr().out.splitlines()]
    assert turns == [16 + quick_fill.TURN_STEPS, quick_fill.TURN_STEPS, quick_fill.TURN_STEPS]
