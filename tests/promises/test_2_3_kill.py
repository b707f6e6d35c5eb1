"""Promises 2 and 3: after kill -9 at any step an entry is whole or absent, and what was acknowledged is there."""

import signal

import pytest

from tests.support.steps import in_child, kill_at, stepping, thinned
from tests.support.stories import STORIES, open_desk, scenes

ACTIONS = {"write", "fsync", "rename", "unlink", "sqlite"}


@pytest.mark.parametrize("story", STORIES)
def test_a_kill_at_every_step(folder, story):
    struck = set()
    for scene in scenes(folder, story):
        for step in thinned(scene.steps, *ACTIONS):
            print(step)
            struck.add(step.action)
            _kill_and_restart(scene, step.number)
        _kill_and_restart(scene, None)
    assert struck == ACTIONS


def _kill_and_restart(scene, number):
    """With no number, the kill comes right after the answer."""
    folder = scene.copy()

    def until_killed(say):
        with open_desk(folder) as desk, stepping(kill_at(number)):
            scene.act.do(desk)
            say("acknowledged")
            signal.raise_signal(signal.SIGKILL)

    assert in_child(until_killed) == (-signal.SIGKILL, ["acknowledged"] if number is None else [])
    with open_desk(folder) as desk:
        scene.assert_nothing_is_lost(desk)
        assert number is not None or scene.act.holds(desk)
        accepted = desk.store.jobs.all()
        desk.work()
        assert all(desk.service.record(job.key).status == "ready" for job in accepted)
        desk.assert_tidy()
        scene.retry(desk)
