import threading

from agent.tail.waker import Waker
from tests.support.programs import PATIENCE


def asleep(waker, wanted, lines=0):
    waker.before_read()
    return waker.after_read(wanted, lines)


def test_a_write_wakes_an_idle_reader(tmp_path):
    log, woken = tmp_path / "engine.log", threading.Event()
    log.touch()
    waker, wanted = Waker(woken.set), {(log, log.stat().st_ino)}
    assert [asleep(waker, wanted), asleep(waker, wanted)] == [False, True]
    log.write_text("a line\n")
    assert woken.wait(PATIENCE)


def test_remote_mounts__lines_that_raised_no_event_bring_back_the_frequent_poll(tmp_path):
    waker, wanted = Waker(lambda: None), {(tmp_path, None)}
    states = [asleep(waker, wanted, lines) for lines in (0, 0, 1, 0, 0)]
    assert states == [False, True, False, False, False]


def test_what_cannot_be_watched_is_polled(tmp_path):
    waker, wanted = Waker(lambda: None), {(tmp_path / "missing", None)}
    assert [asleep(waker, wanted) for _ in range(3)] == [False] * 3
