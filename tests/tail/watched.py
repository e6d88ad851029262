"""A log, the ways to rotate it, and a follower that can be restarted."""

import gzip
import itertools
import os
import shutil
import time

import msgspec

from agent.tail.chain import SavedChain
from agent.tail.follower import Follower


class Watched:
    def __init__(self, folder, pattern="engine.log"):
        self.log = folder / "engine.log"
        self._patterns = [str(folder / pattern)]
        self.follower = Follower(self._patterns)
        self.lines, self.gaps, self.oversized = [], 0, 0
        self.written = []
        # File times move in ticks, and a test is faster than one.
        self._times = itertools.count(time.time_ns(), 1_000_000)

    def write(self, count=1, path=None):
        lines = [f"line {len(self.written) + n}" for n in range(count)]
        self.written += lines
        self.write_bytes("".join(f"{line}\n" for line in lines).encode(), path)

    def write_bytes(self, data, path=None):
        with (path or self.log).open("ab") as log:
            log.write(data)
        self._touch(path or self.log)

    def read(self):
        for _ in range(10_000):
            batch = self.follower.poll()
            self.lines += batch.lines
            self.gaps += batch.gaps
            self.oversized += batch.oversized
            if not batch.more:
                return self.lines
        raise AssertionError("the follower never reaches the end")

    def commit(self):
        self._committed = (
            msgspec.json.encode(self.follower.save().chains),
            list(self.lines),
            self.gaps,
        )

    def crash(self):
        """Back to the last commit, as a sidecar's totals are."""
        saved, lines, self.gaps = self._committed
        self.lines = list(lines)
        self.follower.close()
        self.follower = Follower(self._patterns, msgspec.json.decode(saved, type=list[SavedChain]))

    def restart(self):
        self.commit()
        self.crash()

    def rotation(self, number, ending=""):
        return self.log.with_name(f"{self.log.name}.{number}{ending}")

    def rename(self):
        self._shift()
        self.log.rename(self.rotation(1))
        self.write_bytes(b"")

    def copy(self):
        self._shift()
        shutil.copyfile(self.log, self.rotation(1))
        self._touch(self.rotation(1))

    def truncate(self):
        os.truncate(self.log, 0)
        self._touch(self.log)

    def compress(self, number=1):
        plain = self.rotation(number)
        self.rotation(number, ".gz").write_bytes(gzip.compress(plain.read_bytes()))
        shutil.copystat(plain, self.rotation(number, ".gz"))
        plain.unlink()

    def _shift(self):
        count = len(list(self.log.parent.glob(f"{self.log.name}.*")))
        for number, ending in itertools.product(range(count, 0, -1), ("", ".gz")):
            if self.rotation(number, ending).exists():
                self.rotation(number, ending).rename(self.rotation(number + 1, ending))

    def _touch(self, path):
        now = next(self._times)
        os.utime(path, ns=(now, now))
