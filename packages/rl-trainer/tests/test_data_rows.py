import json
import re
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from rl_config import ConfigError
from rl_trainer.data import Row, read_rows

ROWS = [{"prompt": 'a, "b";\nc\u2028é', "answer": "007"}, {"prompt": "x" * 200_000, "answer": "NA"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TABLE = '\r\nprompt|answer\r\n"a, ""b"";\r\nc\u2028é"|007\r\n\r\n' + "x" * 200_000 + "|NA\r\n|\r\n"
FILES = {
    "a.jsonl": (f"{LINES[0]}\r\n \r\n{LINES[1]}\r\n", ["line 1", "line 3"]),
    "list.json": (json.dumps(ROWS, indent=1), ["row 1", "row 2"]),
    "lines.json": ("\n".join(LINES), ["line 1", "line 2"]),
    "a.CSV": (TABLE.replace("|", ","), ["line 3", "line 6"]),
    "semicolons.csv": (TABLE.replace("|", ";"), ["line 3", "line 6"]),
    "a.tsv": (TABLE.replace("|", "\t"), ["line 3", "line 6"]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", FILES)
def test_values_stay_as_written(tmp_path, name, encoding):
    text, places = FILES[name]
    (file := tmp_path / name).write_bytes(text.encode(encoding))
    expected = [Row(values, f"{file}, {place}") for values, place in zip(ROWS, places, strict=True)]
    assert read_rows([file], "data.train") == expected


def test_files_and_rows_in_memory_join_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = {"prompt": [{"role": "user", "content": "a"}], "answer": 7}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat]), "a.parquet")
    assert read_rows(["a.parquet", {"prompt": "b"}], "data.val") == [
        Row(chat, f"{tmp_path}/a.parquet, row 1"),
        Row({"prompt": "b"}, "data.val, row 2"),
    ]


def test_columns_without_a_name_are_left_out(tmp_path):
    (file := tmp_path / "a.csv").write_text(", prompt ,\n0, a ,\n")
    assert read_rows([file], "data.train")[0].values == {"prompt": " a "}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", b"a", "must end in one of .jsonl"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": }\n', ", line 3: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n[1]\n', ", line 2: a row must be an object"),
        ("a.jsonl", b'\xef\xbb\xbf{"a": 1}\n{"\xe9": 1}\n', ", line 2: not UTF-8"),
        ("a.jsonl", b"\n\n", "is empty"),
        ("a.json", b'[\n{"a": 1},\n{a: 1}]', ", line 3: not valid JSON"),
        ("a.json", b'{"rows": []}', "must hold a list"),
        ("a.json", b'[{"a": 1}, "b"]', ", row 2: a row must be an object"),
        ("a.json", b"[]", "is empty"),
        ("a.json", b"", "is empty"),
        ("a.csv", b"a,b\n", "is empty"),
        ("a.csv", b'a,b\n"1\n1",2\n1,2,3\n', ", line 4: 3 field(s), but the header has 2"),
        ("a.csv", b"a,b\n1\n", ", line 2: 1 field(s)"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', ", line 2: broken quoting"),
        ("a.csv", b"a,b,a\n1,2,3\n", "the column 'a' twice"),
        ("a.parquet", b"text", "not a readable Parquet file"),
    ],
)
def test_a_broken_file_is_named_with_the_place(tmp_path, name, content, expected):
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=f"{re.escape(str(file))}.*{re.escape(expected)}"):
        read_rows([file], "data.train")


def test_sources_that_are_no_files(tmp_path):
    for source, expected in [(tmp_path / "a.jsonl", "does not exist"), (tmp_path, "is a folder"), (3, "row 1")]:
        with pytest.raises(ConfigError, match=rf"data\.val.*{expected}"):
            read_rows([source], "data.val")


def test_reading_text_files_imports_nothing_heavy(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(LINES[0], encoding="utf-8")
    code = """
import sys
from rl_trainer.data import read_rows
read_rows([sys.argv[1]], "data.train")
print([name for name in ("torch", "transformers", "datasets", "pyarrow", "numpy") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code, file], text=True) == "[]\n"
