"""Encodings, limits and hostile names in CSV and JSON Lines."""

import json

import pytest

from twinrl.core.errors import FormatError
from twinrl.offline import read_log

ACTIONS = ("café", "€5 \u2013 Köln")
TEXTS = {
    "csv": "action,reward\n" + "".join(f"{action},1\n" for action in ACTIONS),
    "jsonl": "".join(f'{{"action": "{action}", "reward": 1}}\n' for action in ACTIONS),
}


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        ("", "windows-1252"),
        *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")),
    ],
)
def test_encodings(tmp_path, suffix, mark, encoding):
    (tmp_path / f"log.{suffix}").write_bytes((mark + TEXTS[suffix]).encode(encoding))
    assert read_log(tmp_path / f"log.{suffix}").actions == ACTIONS


@pytest.mark.parametrize("nested", [False, True])
def test_too_many_keys_are_refused_before_the_rest_is_parsed(tmp_path, nested):
    states = [{f"key{row}": 1} for row in range(20_000)]
    rows = [{"action": 0, "reward": 1} | ({"state": state} if nested else state) for state in states]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\nnot JSON\n")
    line = 10_001 if nested else 9_999
    with pytest.raises(FormatError, match=f"line {line}: .*10,001 different keys is over the limit"):
        read_log(tmp_path / "log.jsonl")


@pytest.mark.parametrize(
    "text", ["action,\x1b[2Jgain\n0,1\n", "action,reward,\x1b[2Jx\n0,1,1\n0,1,2\n0,1,oops\n"]
)
def test_a_terminal_escape_in_a_name_is_spelled_out(tmp_path, text):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(FormatError) as raised:
        read_log(tmp_path / "log.csv")
    assert "\\x1b[2J" in str(raised.value)
    assert "\x1b" not in str(raised.value)


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl.gz", "log.parquet"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (tmp_path / name).write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    )
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(FormatError, match=f"{name}: this is a Git LFS pointer"):
            read_log(source)


def test_columns_that_give_no_feature_are_noted(tmp_path):
    (tmp_path / "log.csv").write_text("x,,blank,action,reward\n1,2,,a,1\n")
    notes = " ".join(read_log(tmp_path / "log.csv").notes)
    assert "no name: column 2" in notes
    assert "empty: blank" in notes


UNEVEN = 'Title\naction,note,reward,\na, "x,\ny",1\n\n  \nb,5" nail,2,,,\nc,,4,\n'


@pytest.mark.parametrize("line_break", ["\n", "\r\n", "\r"])
def test_rows_of_uneven_width_keep_their_order_and_their_lines(tmp_path, line_break):
    def read(text):
        (tmp_path / "log.csv").write_text(text, newline=line_break)
        return read_log(tmp_path / "log.csv")

    log = read(UNEVEN)
    assert log.decisions.reward.tolist() == [1, 2, 4]
    assert log.schema.features[0].categories == ('5" nail', f"x,{line_break}y")
    assert read(UNEVEN + 'd,,"8').reward_sum == 15
    for row, message in [
        ("d,,much", "reward: expected a number"),
        ("d,1", "2 cells, but the header has 3"),
        ("d,,1,,1", "5 cells, but the header has 3"),
        ('d,,"1\ne,,1', "a quote is left open"),
    ]:
        with pytest.raises(FormatError, match=f"line 9: {message}"):
            read(UNEVEN + row)


def test_a_cell_of_several_megabytes(tmp_path):
    (tmp_path / "log.csv").write_text(f'note,action,reward\n"{"x" * 3_000_000}",a,1\ny,b,2\n')
    assert read_log(tmp_path / "log.csv").reward_sum == 3


def test_a_row_of_units_is_named_as_such(tmp_path):
    rows = [f"1,2024-01-0{day},2{day}.5,heat,{day}" for day in range(1, 4)]
    text = "\n".join(["episode,timestamp,temperature,action,reward", "-,UTC,°C,-,EUR", *rows])
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(FormatError, match="line 2: this row holds units"):
        read_log(tmp_path / "log.csv")


def test_too_many_columns_are_refused_by_the_header_alone(tmp_path):
    header = ",".join(f"x{index}" for index in range(10_001))
    (tmp_path / "log.csv").write_text(f"{header},action,reward\na broken row\n")
    with pytest.raises(FormatError, match="10,001 features is over the limit of 10,000"):
        read_log(tmp_path / "log.csv")
