"""A PostgreSQL cluster of the tests' own, on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.programs import free_port, lacking


class Cluster:
    def __init__(self):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        self._pg_ctl = os.environ.get("PG_CTL") or shutil.which("pg_ctl") or (debian and debian[-1])
        if not self._pg_ctl:
            lacking("needs pg_ctl on PATH or in PG_CTL: apt-get install postgresql")
        # It refuses to run as root, and no other user may enter pytest's folders.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder, self._numbers = tempfile.mkdtemp(prefix="enginewatch-pg-"), itertools.count()
        if self._user:
            shutil.chown(self._folder, self._user)
            Path(self._folder).chmod(0o711)  # for its socket
        self._port = free_port()
        self._url = f"postgresql://tester@127.0.0.1:{self._port}"
        self._control("initdb", "-o", "--username=tester --auth=trust --encoding=UTF8 --no-sync")
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -c fsync=off"
        self._control("start", "-o", options, "-l", f"{self._folder}/log")

    def new_database(self, over_tcp=True):
        name = f"test{next(self._numbers)}"
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        by_socket = f"postgresql://tester@/{name}?host={self._folder}&port={self._port}"
        return f"{self._url}/{name}" if over_tcp else by_socket

    def stop(self):
        self._control("stop", "-m", "immediate")
        shutil.rmtree(self._folder)

    def _control(self, *arguments):
        command = [self._pg_ctl, *arguments, "--silent", "-D", f"{self._folder}/data"]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True)
