import os
from pathlib import Path

import pytest

from agent.errors import UsageError
from agent.loadtest.workloads.traces import read_trace

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST = "Timestamp;Model;Request tokens;Response tokens\n"
# Times, input tokens and output tokens.
MEANT = [(0, 1200, 44), (1.5, 396, 109)]


def read(tmp_path, text, encoding="utf-8", most=None):
    (path := tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    return read_trace(path, most)


def figures(trace):
    return [(each.at, each.input_tokens, each.output_tokens) for each in trace.samples]


@pytest.mark.parametrize(
    "text",
    [
        AZURE + "2023-11-16 18:15:46.6805900,1200,44\n2023-11-16 18:15:48.1805900,396,109\n",
        AZURE
        + "2024-05-10 00:00:00.009930+00:00,1200,44\r\n2024-05-10T02:00:01.509930+02:00,396,109",
        AZURE + '11/16/2023 6:15:46 PM,"1,200",44.0\n11/16/2023 6:15:47.5 PM,396,109\n',
        AZURE + "30/11/2023 23:59:59,1200,44\n01/12/2023 00:00:00.5,396,109\n",
        AZURE + "16 Nov 2023 18:15:46,1200,44\n16 Nov 2023 18:15:47.5,396,109\n",
        AZURE + "45246.5,1.200E+03,44\n45246.50001736111111,396,109\n",
        "sep=;\nAzure, 2023;;\n;;\n generated tokens ;Timestamp;CONTEXT_TOKENS\n44;05.11.2023 18:15:46,5;1.200\n;;\n\n109;05.11.2023 18:15:48;396\n",
        "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens\n5,a,GPT-4,1200,44,1244\n6,b,GPT-4,7,0,7\n6.5,c,ChatGPT,396,109,505\n",
        BURST + "999,5;x;1 200;44\n1.001;x;396;109\n",
        BURST.replace(";", "\t") + "6,5\tx\t396\t109\n5\tx\t1200\t44\n",
        '{"timestamp": 500, "input_length": 1200, "output_length": 44}\n\n{"Timestamp": "2000", "input_length": 396.0, "output_length": 109}\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_however_it_was_saved(tmp_path, text, encoding):
    assert figures(read(tmp_path, text, encoding)) == MEANT


def test_mooncake_s_blocks_and_a_limit_on_rows(tmp_path):
    row = '{"timestamp": 0, "input_length": 900, "output_length": 5, "hash_ids": [0, 46.0]}\n'
    trace = read(tmp_path, row * 2 + "not read", most=2)
    assert [each.blocks for each in trace.samples] == [((0, 512), (46, 512))] * 2


def test_one_cell_settles_how_the_others_are_spelled(tmp_path):
    trace = read(tmp_path, BURST + "1;x;512.000;44\n2;x;1.200;44\n")
    assert [each.input_tokens for each in trace.samples] == [512_000, 1200]


def test_a_pipe_is_read_once_and_only_as_far_as_needed():
    reader, writer = os.pipe()
    os.write(writer, (BURST + "1;x;5;6\r\n2;x;7;8\r\n3;x").encode())
    try:  # the writer stays open, so reading to the end would never return
        trace = read_trace(Path(f"/dev/fd/{reader}"), most=2)
    finally:
        os.close(reader)
        os.close(writer)
    assert figures(trace) == [(0, 5, 6), (1, 7, 8)]


def test_lines_may_span_reads(tmp_path):
    rows = "".join(f"{number};x;{number};3\r" for number in range(1, 9001))
    trace = read(tmp_path, BURST + rows, "utf-16")
    assert [each.input_tokens for each in trace.samples] == list(range(1, 9001))


def test_failed_requests_are_left_out_and_counted(tmp_path):
    assert read(tmp_path, BURST + "1;x;5;0\n2;x;5;5\n").skipped == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BURST + "1;x;5;5\n\n2;x;many;5\n", "line 4: Request tokens is 'many'"),
        (BURST + "1;x;5;-5\n", "line 2: Response tokens is '-5'"),
        (BURST + "1;x;5,5;5\n", "line 2: Request tokens"),
        (BURST + "1;x;374,000;44,000\n", "line 2: .* two ways"),
        (BURST + "1;x;512.000;44\n", "line 2: Request tokens is '512.000', .* two ways"),
        (AZURE + "2023-11-16 18:15:46,512.000,44\n", "line 2: .* two ways"),
        (AZURE + "30000,5,5\n30001,5,5\n", "line 2: .* as seconds or as a spreadsheet's days"),
        (AZURE + "45246.25,5,5\n45246.5,5,5\n", "line 2: .* two ways"),
        (BURST + "1;x;5\n", "line 2: Response tokens is empty"),
        (BURST + "1;x;5;5\nNaN;x;5;5\n", "line 3: The time is 'NaN'"),
        (BURST + "1,250;x;5;5\n2,375;x;5;5\n", "line 3: .* two ways"),
        (AZURE + "2023-11-16 18:15:46,1,200,44\n", "line 2: The row has more cells"),
        (AZURE + "01/02/2024 10:00:00,5,5\n02/02/2024 10:00:00,5,5\n", "line 3: .* two ways"),
        (AZURE + "15:46.7,5,5\n", "line 2: The time"),
        (AZURE + "16.11.2023 18:15,5,5\n", "line 2: The time"),
        (AZURE + "16.11.2023,5,5\n", "line 2: The time"),
        (AZURE, "no requests"),
        ("a,b\n1,2\n", "not a known trace"),
        ('{"timestamp": 0, "input_length": 5, "output_length": 5}\n{"timestamp": 1,\n', "line 2: This is not valid JSON"),
    ],
)  # fmt: skip
def test_a_bad_row_is_named(tmp_path, text, words):
    with pytest.raises(UsageError, match=rf"trace\.csv.*{words}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("Timestamp,Request tokens,Response tokens\n", "1,5,not a number\n"),
        ("", '{"timestamp": 1, "input_length": 5, not JSON\n'),
    ],
)
def test_a_trace_past_the_limit_is_refused_before_its_rows_are_parsed(
    tmp_path, monkeypatch, head, row
):
    monkeypatch.setattr("agent.loadtest.workloads.traces.MAX_REQUESTS", 1000)
    (path := tmp_path / "trace").write_text(head + row * 1100)
    with pytest.raises(UsageError, match="more than 1,000 rows"):
        read_trace(path)
