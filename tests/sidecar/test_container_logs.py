"""Lines that a runtime has split, or that a dying writer has torn."""

import json

from agent.reading.batch import Batch
from parsers.formats.envelopes import LONG_LINE
from tests.support.logs import (
    append,
    document,
    lines_of,
    new_reader,
    status_of,
    tgi_start,
    tgi_success,
)

SUCCESS = tgi_success(tokens=7)[:-1] + ', "prompt": "s3cr3t"}'


def cri(stream, tag, text):
    return f"2026-01-01T00:00:00.000000001Z {stream} {tag} {text}"


def test_cri_partial_lines__they_outlast_a_rotation_and_a_kill_and_are_never_stored(
    programs, tmp_path
):
    log = tmp_path / "0.log"
    append(log, [cri("stdout", "F", line) for line in tgi_start()])
    first = programs.sidecar("--log", log)
    first.until_health("ok")
    append(log, [cri("stdout", "P", SUCCESS[:50]), cri("stderr", "F", tgi_success(tokens=1))])
    log.rename(tmp_path / "0.log.20260101-000000")
    append(log, [cri("stdout", "P", SUCCESS[50:-1]), cri("stderr", "F", tgi_success(tokens=1))])
    for sidecar in (first, None):
        sidecar = sidecar or programs.sidecar("--log", log)
        sidecar.until(lambda status: status["requests"]["finished"] == 2)
        sidecar.kill()
    assert not [file for file in (tmp_path / "state").iterdir() if b"s3cr3t" in file.read_bytes()]
    append(log, [cri("stdout", "F", SUCCESS[-1:])])
    status = programs.sidecar("--log", log).until(lambda status: status["lines"]["read"] == 7)
    assert (
        status["requests"]["output_tokens"],
        status["lines"]["unreadable"],
        status["lines"]["gaps"],
    ) == (9, 0, 0)


def test_pieces_that_are_gone_at_the_restart_are_a_gap(programs, tmp_path):
    log = tmp_path / "0.log"
    append(
        log, [*(cri("stdout", "F", line) for line in tgi_start()), cri("stdout", "P", SUCCESS[:50])]
    )
    first = programs.sidecar("--log", log)
    first.until_health("ok")
    first.kill()
    log.unlink()
    assert programs.sidecar("--log", log).status()["lines"]["gaps"] >= 1


def test_docker_splits__a_cut_inside_a_character_is_tolerated():
    data = (SUCCESS.replace("s3cr3t", "é") + "\n").encode()
    cut = data.index("é".encode()) + 1
    halves = [
        json.dumps({"log": half.decode(errors="replace"), "stream": "stdout"})
        for half in (data[:cut], data[cut:])
    ]
    other = json.dumps({"log": tgi_success(tokens=1) + "\n", "stream": "stderr"})
    assert status_of([halves[0], other, halves[1]])["requests"]["output_tokens"] == 8


def test_torn_line__the_fragment_is_counted_and_the_record_glued_to_it_is_kept():
    for cut in range(1, len(SUCCESS)):
        status = status_of([*tgi_start(), SUCCESS[:cut] + SUCCESS])
        assert (status["requests"]["output_tokens"], status["lines"]["unreadable"]) == (7, 1), cut


def test_a_long_line_reads_as_a_short_one_does():
    statuses = []
    for length in (1, LONG_LINE):
        line = SUCCESS.replace("s3cr3t", "漢\N{GRINNING FACE}" * length).replace("1.5s", "1.5µs")
        reader = new_reader()
        reader.feed(Batch(lines_of(line.encode())))
        statuses.append(document(reader))
    assert statuses[0] == statuses[1]
    assert statuses[0]["latency"]["e2e"]["sum"] == 1.5e-6
