"""Each format of the real journalctl gives the lines that the engine wrote."""

import subprocess

import pytest

from parsers.formats.envelopes import Envelopes
from tests.support.logs import lines_of
from tests.support.programs import outside_program

FORMATS = ["verbose", "export", "json", "json-pretty", "json-seq", "json-sse"]
# A line with colour codes is exported after its length, whose bytes can be any character.
LENGTHS = [10, 13, 27, 65, 200, 255, 256, 266, 512, 700, 2400, 7000, 9000]
COLOURED = ["\x1b[0m" + "x" * (length - 4) for length in LENGTHS]
PLAIN = ["INFO ready", '  File "a.py", line 3', "NAME=value", "two\n  lines"]


def entry(number, message, *further):
    fields = [
        ("__REALTIME_TIMESTAMP", str(1798182900000000 + number)),
        ("__MONOTONIC_TIMESTAMP", str(number)),
        ("_BOOT_ID", "1" * 32),
        ("_CMDLINE", "vllm serve --api-key hunter2"),
        *further,
    ]
    text = "".join(f"{name}={value}\n" for name, value in fields).encode()
    for name, value in ((b"_SELINUX_CONTEXT", b"unconfined\n"), (b"MESSAGE", message.encode())):
        text += b"%s\n%s%s\n" % (name, len(value).to_bytes(8, "little"), value)
    return text + b"\n"


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    writer = outside_program("systemd-journal-remote", "JOURNAL_REMOTE", "install it")
    entries = [entry(number, text) for number, text in enumerate(PLAIN + COLOURED, 1)]
    entries += [entry(98, "cut in ", ("_LINE_BREAK", "line-max")), entry(99, "two")]
    path = tmp_path_factory.mktemp("journal") / "engine.journal"
    command = [writer, f"--output={path}", "-"]
    subprocess.run(command, input=b"".join(entries), check=True, capture_output=True)
    return path


def unwrapped(lines):
    texts = map(Envelopes().unwrap, lines)
    return "\n".join(text for text in texts if text).split("\n")


@pytest.mark.parametrize("output", FORMATS)
def test_only_the_messages_are_read(journal, output):
    command = ["journalctl", "--all", f"--file={journal}", f"--output={output}"]
    lines = lines_of(subprocess.run(command, check=True, capture_output=True).stdout)
    expected = [*"\n".join(PLAIN).split("\n"), *(text[4:] for text in COLOURED), "cut in two"]
    # The brace that opens json-pretty comes before anything shows the format.
    assert unwrapped(lines[output == "json-pretty" :]) == expected


@pytest.mark.parametrize(
    "forged",
    ["__CURSOR=s=1", "Fri 2026-12-25 07:15:00.104729 UTC [s=2c;i=1]", '\t"MESSAGE" : "a",'],
)
def test_a_plain_log_is_read_on_after_a_line_that_looks_like_the_journal_s(forged):
    assert unwrapped([forged, "INFO ready", "NAME=value"]) == ["INFO ready", "NAME=value"]
