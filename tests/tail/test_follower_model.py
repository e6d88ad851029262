"""Plays writes, rotations, truncations, crashes and restarts against a list of what was written."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from tests.tail.watched import Watched


class Rotations(RuleBasedStateMachine):
    @initialize(
        pattern=st.sampled_from(["engine.log", "engine.log*"]),
        lines=st.integers(0, 2),
        copies=st.booleans(),
    )
    def start(self, pattern, lines, copies):
        self.copies = copies
        self.folder = tempfile.TemporaryDirectory()
        self.watched = Watched(Path(self.folder.name), pattern)
        self.watched.write(lines)
        self.watched.read()
        self.watched.commit()
        self.compressed = self.restarted = self.truncated = False

    @rule(count=st.sampled_from([1, 2, 200]))
    def write(self, count):
        self.watched.write(count)

    @rule(read_between=st.booleans())
    def rotate(self, read_between):
        if not self.copies:
            self.watched.rename()
            return
        self.watched.copy()
        if read_between:
            self.watched.write(1)
            self.read()
            self.watched.commit()  # that line is in no file from now on
        self.watched.truncate()

    @rule()
    def truncate(self):
        """As `>` does when the engine starts again, after its old lines are safe with us."""
        self.read()
        self.watched.commit()
        self.watched.truncate()
        self.truncated = True

    @rule()
    def crash(self):
        self.watched.crash()
        self.restarted = True

    @precondition(lambda self: self.watched.rotation(1).exists())
    @rule()
    def compress(self):
        self.watched.compress()
        self.compressed = True

    @rule()
    def restart(self):
        self.watched.restart()
        self.restarted = True

    @rule()
    def read(self):
        assert self.watched.read() == self.watched.written
        # An archive whose inode was reused while we were down looks just like a copy.
        may_have_gaps = self.copies or self.truncated or (self.compressed and self.restarted)
        assert may_have_gaps or self.watched.gaps == 0

    def teardown(self):
        if hasattr(self, "watched"):
            self.read()
            self.watched.follower.close()
            self.folder.cleanup()


TestRotations = Rotations.TestCase
TestRotations.settings = settings(max_examples=150, stateful_step_count=20)
