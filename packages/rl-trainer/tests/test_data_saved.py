"""Files as other frameworks, editors and spreadsheets write them."""

import csv
import datetime
import io
import json
import re
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_config import ConfigError, DataConfig
from rl_trainer.data import read_rows, rows, to_examples
from rl_trainer.data.formats import workbooks

USER = {"role": "user", "content": "a"}
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])
PIECES = [",", ";", "\t", "|", '"', "\n", " ", "007", "NA", "1e-6", "café.", "text", "answer", "sep=;"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


def load(*files, **keys):
    config = DataConfig(**keys)
    return to_examples(read_rows(files, "data.train", config), config)


def pairs(*files, **keys):
    return [(example.prompt, example.answer) for example in load(*files, **keys)]


def test_verl_trl_and_slime_files_in_one_run(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    chat = [USER, call, {"role": "tool", "content": "1"}]
    verl = [
        {
            "prompt": chat,
            "data_source": "s",
            "answer": "worked",
            "reward_model": {"ground_truth": "007"},
            "images": None,
        },
        {"prompt": [USER], "data_source": None, "reward_model": None, "extra_info": {"index": 2**62 + 1}},
    ]
    verl[0]["extra_info"] = None
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl), tmp_path / "verl.parquet", row_group_size=1)
    labels = ["skipped", 10**30 + 1, "NA", 1.0, [1, "1"], "skipped"]
    (tmp_path / "slime.jsonl").write_text("".join(json.dumps({"input": "i", "label": x}) + "\n" for x in labels))
    (tmp_path / "trl.csv").write_text('prompt;solution\n"[{""role"": ""user"", ""content"": ""a""}]";1.50\n')
    found = load(tmp_path / "verl.parquet", f"{tmp_path}/slime.jsonl@[1:-1]", tmp_path / "trl.csv")
    assert repr([example.answer for example in found]) == repr(["007", None, *labels[1:-1], "1.50"])
    assert [example.source for example in found[:3]] == ["s", None, None]
    assert (found[0].prompt, found[-1].prompt) == ([USER, call | {"content": ""}, chat[2]], [USER])
    assert found[2].origin == f"{tmp_path}/slime.jsonl, line 2"
    assert [answer for _, answer in pairs(tmp_path / "verl.parquet", answer_key="extra_info.index")] == [
        None,
        2**62 + 1,
    ]


@SEEDED
@given(
    table=st.lists(st.tuples(CELLS.map("q{}".format), CELLS, CELLS), min_size=1, max_size=4),
    mark=st.sampled_from(",;\t|"),
    above=st.sampled_from([[], [["Question"], []], [["Set 1, final; v2", "", ""]], [["Details", "", "Values"]], "sep"]),
    spelling=st.sampled_from([str, str.upper, "{} ".format, lambda name: name.replace("_", " ").title()]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=ENCODINGS,
    line_end=LINE_ENDS,
)
def test_any_saved_table_reads_back(tmp_path_factory, table, mark, above, spelling, quoting, encoding, line_end):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=mark, quoting=quoting, lineterminator="\n")
    text.write(f"sep={mark}\n") if above == "sep" else writer.writerows(above)
    writer.writerows([map(spelling, ["prompt", "answer", "my_note"]), table[0], [], ["", "", ""], *table[1:]])
    file = tmp_path_factory.getbasetemp() / "é (2).csv"
    file.write_bytes(text.getvalue().replace("\n", line_end).encode(encoding))
    assert [(e.prompt, e.answer, e.row["my_note"]) for e in load(file, encoding="cp1252")] == table


@SEEDED
@given(
    answers=st.lists(CELLS | st.integers() | st.floats(allow_nan=False) | st.none() | st.lists(CELLS), min_size=2),
    as_list=st.booleans(),
    suffix=st.sampled_from([".json", ".jsonl"]),
    encoding=ENCODINGS,
    line_end=LINE_ENDS,
)
def test_any_saved_json_reads_back(tmp_path_factory, answers, as_list, suffix, encoding, line_end):
    records = [{"Q ": "é", "a": answer} for answer in answers]
    parts = [
        json.dumps(part, ensure_ascii=False, indent=as_list or None) for part in ([records] if as_list else records)
    ]
    file = tmp_path_factory.getbasetemp() / f"a{suffix}"
    file.write_bytes("\n \n".join(parts).replace("\n", line_end).encode(encoding))
    assert repr(pairs(file, prompt_key="q", answer_key="A", encoding="cp1252")) == repr(
        [("é", answer) for answer in answers]
    )


@SEEDED
@given(
    content=st.lists(st.sampled_from([*(p.encode() for p in [*PIECES, *"[]{}:\r\0", "prompt"]), b"\xff\xfe", b"\xe9"])),
    suffix=st.sampled_from([".csv", ".json", ".jsonl", ".xlsx", ".parquet"]),
)
def test_any_bytes_are_read_or_refused_by_name(tmp_path_factory, content, suffix):
    (file := tmp_path_factory.getbasetemp() / f"b{suffix}").write_bytes(b"".join(content))
    try:
        outcome = load(file)[0].origin
    except ConfigError as error:
        outcome = str(error)
    assert str(file) in outcome


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ('prompt, answer\n"a, b", 007\nprompt, answer\nc,  d\n', {}, [("a, b", "007"), ("c", "d")]),
        (",prompt,kind\n0, a,text\n", {}, [(" a", None)]),
        ("Stand:;heute\nFrage;Lösung\n1,5?;1,5\n", {"prompt_key": "frage", "answer_key": "LÖSUNG"}, [("1,5?", "1,5")]),
        ("prompt\na; text\n", {}, [("a; text", None)]),
        (",prompt,answer\n0,question,answer\n", {}, [("question", "answer")]),
        ("prompt,answer,\na,b,\nquestion,answer,x\n", {}, [("a", "b"), ("question", "answer")]),
        ("prompt,answer\ntext,(km)\na,1\n", {}, [("a", "1")]),
        ("|prompt|answer|\n|---|---:|\n|a|1|\n", {}, [("a", "1")]),
        ("prompt,kind\nquestion,label\n", {}, [("question", None)]),
        ("en,de\ntext,label\nb,c\n", {"prompt_key": "en", "answer_key": "de"}, [("text", "label"), ("b", "c")]),
        ("en;de\na, text, b;c\nd;e\n", {"prompt_key": "en"}, [("a, text, b", None), ("d", None)]),
        ("# Source: me\nSaved:,today\nprompt,answer\na,b\n", {}, [("a", "b")]),
        ("Details,Values\nprompt,answer\na,b\n", {"prompt_key": "prompt"}, [("a", "b")]),
        ("prompt,answer\na,b\n\ufeffPrompt,Answer\nc,d\n", {}, [("a", "b"), ("c", "d")]),
        ("prompt,answer\na,1\nb,2\nTotal,3\n", {}, [("a", "1"), ("b", "2")]),
        ('id,prompt,answer\n1,a,1\nGrand total:,,"1,000"\nAverage,,1\n', {}, [("a", "1")]),
        ("prompt,answer\na,1\nb,2\nSubtotal,3\nc,4\nSumme,7\n", {}, [("a", "1"), ("b", "2"), ("c", "4")]),
        (
            "prompt,answer\na,1\ntotal,5\nb,1\ntotal,gesamt\n",
            {},
            [("a", "1"), ("total", "5"), ("b", "1"), ("total", "gesamt")],
        ),
    ],
)
def test_rows_that_could_mislead(tmp_path, text, keys, expected):
    (file := tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert pairs(file, **keys) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "prompt\n Привет".encode("cp1251"), "line 2: not UTF-8"),
        ("a.csv", "prompt\n你好吗\n".encode("gbk"), "line 2: not UTF-8"),
        ("a.csv", "prompt\nŁódka\n".encode("cp1250"), "line 2: not UTF-8 .* data.encoding"),
        ("a.jsonl", '{"prompt": "café"}'.encode("cp1252"), "line 1: not UTF-8 .* data.encoding"),
        ("a.csv", b"en,de\nboat,Boot\ntext,Text2\nb,c\n", "no prompt .* columns are: en, de"),
        ("a.csv", b"word\nboat\nship\nquestion\nb\n", "no prompt .* columns are: word"),
        ("a.csv", b"word,letters\ntext,4\nb,1\n", "no prompt .* columns are: word, letters"),
        ("a.csv", b"Frage,Antwort\na,b\nquestion,answer\nc,d\n", "line 1 and line 3 could each be the header"),
        ("a.csv", b"What is 2 + 3?,5\nWhat is 1 + 1?,2\n", "line 1: this looks like data"),
        ("a.csv", b"What does an answer follow?,question\na,b\n", "line 1: this looks like data"),
        ("a.csv", b"prompt,answer\na,b\nanswer,prompt\nd,c\n", "line 3: a second header"),
        ("a.csv", b"prompt\na,5\nb,6\n", "line 2: 2 field"),
        ("a.csv", b"prompt\n#NAME?\n", "line 2: .* spreadsheet error"),
        ("a.csv", b"prompt,Answer,ANSWER\na,1,2\n", "both 'Answer' and 'ANSWER'"),
        ("a.csv", b"```csv\nprompt\na\n```", "code fence"),
        ("a.csv", b"prompt\n\"[{'role': 'user', 'content': 'a'}]\"", "line 2: .* messages, but is not JSON"),
        ("a.json", b'[{"prompt": "a"},\n]', "Remove the comma"),
        ("a.jsonl", b"// mine\n{}", "line 1: .* no comments"),
        ("a.jsonl", b'{"a": ' + b"[" * 64 + b"1" + b"]" * 64 + b"}", "line 1: .* 64 levels"),
        ("a.jsonl", b'{}\n{"a": ' + b"[" * 100_000, "line 2: .* 64 levels"),
        ("a.jsonl", b'{"a": ' + b"1" * 5000 + b"}", "line 1: a number has more digits"),
        ("a.jsonl", b'{"a": {"b": ["' + b"x" * (1 << 20) + b'"]}}', "line 1: this row is larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(tmp_path, monkeypatch, name, content, expected):
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 1 << 20)
    (file := tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=expected):
        load(file)


def test_the_encoding_is_for_the_files_that_are_not_unicode(tmp_path):
    files = [tmp_path / f"{encoding}.csv" for encoding in ("cp1250", "utf-8", "utf-16")]
    for file in files:
        file.write_bytes("prompt,answer\nŁódka,łódź\n".encode(file.stem))
    assert pairs(*files, encoding="cp1250") == [("Łódka", "łódź")] * 3
    for encoding, expected in ("ascii", "line 2: not ASCII text. Correct data.encoding"), ("polish", "no known"):
        with pytest.raises(ConfigError, match=expected):
            load(files[0], encoding=encoding)


def test_parquet_gives_the_values_that_were_written(tmp_path):
    nested = pyarrow.struct({"all": pyarrow.list_(pyarrow.float32())})
    columns = {
        "single": pyarrow.array([0.1, 2.7, 2.0**30, None], pyarrow.float32()),
        "nested": pyarrow.array([{"all": [1e-5, None]}, None, {"all": None}, {"all": []}], nested),
        "mixed": pyarrow.array(['"Lima"', "5", '["007"]', None], pyarrow.json_()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert [list(row.values.values()) for row in read_rows([tmp_path / "a.parquet"], "data.train")] == [
        [0.1, {"all": [1e-5, None]}, "Lima"],
        [2.7, None, 5],
        [2**30, {"all": None}, ["007"]],
        [None, {"all": []}, None],
    ]


def merged(file, table, *ranges):
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)
    for cells in ranges:
        book.active.merge_cells(cells)
    book.create_sheet("Notes").append(["Collected in May"])
    book.save(file)
    return file


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    table = [["Capitals"], ["prompt", "answer"], ["a", "Lima"], ["b"], ["c"], ["d"], ["tall", 1], [], ["Total", 1]]
    file = merged(tmp_path / "a.xlsx", table, "A1:B1", "B3:B5", "A7:A8", "B7:B8")
    assert pairs(file) == [("a", "Lima"), ("b", "Lima"), ("c", "Lima"), ("d", ""), ("tall", "1")]
    with pytest.raises(ConfigError, match="row 1: the header goes on in the next row"):
        load(merged(file, [["prompt", "Values"], [None, "answer"], ["a", 1]], "A1:A2"))


def workbook(file, *cells, sheets=()):
    book = openpyxl.Workbook()
    for row in [["My questions"], [], ["Prompt", "Answer"], *(["q", value] for value, _ in cells)]:
        book.active.append(row)
    for number, (_, form) in enumerate(cells, 4):
        book.active.cell(number, 2).number_format = form
    book.create_sheet("Empty")
    for name in sheets:
        for row in ["prompt"], [name]:
            (book[name] if name in book else book.create_sheet(name)).append(row)
    book.save(file)
    return file


def test_a_workbook_gives_its_cells_as_shown(tmp_path):
    shown = [
        ("007", "@", "007"),
        (7, "000", "007"),
        (5.0, "General", "5"),
        (0.1 + 0.2, "General", "0.3"),
        (2.5, "0", "3"),
        (-1500.5, "#,##0.00", "-1,500.50"),
        (0.125, "0.0%", "12.5%"),
        (3, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', "$3.00"),
        (3, "0.0#\\ [$€-407]", "3.0 €"),
        (0.5, "# ?/?", "0.5"),
        (1e-6, "0.00E+00", "1e-06"),
        (True, "General", "TRUE"),
        (None, "General", ""),
        (datetime.date(2024, 3, 5), "dd/mm/yyyy", "2024-03-05"),
        (datetime.datetime(2024, 3, 5, 6, 7), "d.m.yy h:mm", "2024-03-05 06:07:00"),
    ]
    found = load(file := workbook(tmp_path / "a.xlsx", *(case[:2] for case in shown)))
    assert [example.answer for example in found] == [case[2] for case in shown]
    assert found[0].origin == f"{file}, row 4"


def test_one_of_several_sheets_must_be_named(tmp_path):
    file = workbook(tmp_path / "a.xlsx", (1, "0"), sheets=["Set 2"])
    assert pairs(f"{file}@set 2@[:1]") == [("Set 2", None)]
    for source, expected in (file, "several sheets. Name one of Sheet, Set 2"), (f"{file}@X", "no sheet 'X'"):
        with pytest.raises(ConfigError, match=expected):
            load(source)


def test_a_formula_needs_its_saved_result(tmp_path):
    file = workbook(tmp_path / "a.xlsx", (1, "0"), ("=2+3", "0.0"))

    def saved(result, flag):
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
            for name in old.namelist():
                part = re.sub(rb"</f><v ?(/>|></v>)", b"</f>" + result, old.read(name))
                new.writestr(name, part.replace(b'fullCalcOnLoad="1"', flag))
        return tmp_path / "b.xlsx"

    assert pairs(saved(b"<v>5</v>", b"")) == [("q", "1"), ("q", "5.0")]
    for result, flag in (b"", b""), (b"<v>0</v>", b'fullCalcOnLoad="1"'):
        with pytest.raises(ConfigError, match="cell B5: this formula has no saved result"):
            load(saved(result, flag))
    with pytest.raises(ConfigError, match="cell B4: it shows the error #DIV/0!"):
        load(workbook(file, ("#DIV/0!", "0")))


@pytest.mark.parametrize(
    ("limit", "expected"), [("MAX_UNPACKED_BYTES", "unpacks to more"), ("MAX_CELLS", "spans more")]
)
def test_a_workbook_may_not_expand_without_bound(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(workbooks, limit, 4)
    with pytest.raises(ConfigError, match=expected):
        load(workbook(tmp_path / "a.xlsx", (1, "0")))


@pytest.mark.parametrize(
    "latex", [r"\tfrac12", r"\textbf{(A)}", r"\bar{x}", r"\triangle ABC", r"x \neq 0", r"\tan x", r"\sqrt{2}"]
)
def test_other_latex_with_single_backslashes_is_refused_with_advice(tmp_path, latex):
    (file := tmp_path / "rows.jsonl").write_text(f'{{"prompt": "{latex}"}}')
    with pytest.raises(ConfigError, match="Double each backslash"):
        load(file)


def test_lines_and_tabs_before_words_are_no_latex(tmp_path):
    prompt = "a\neq = 1\n\tan apple\tto go\nequal\nu"
    (file := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": prompt, "answer": "1"}))
    assert pairs(file) == [(prompt, "1")]


@pytest.mark.parametrize("total", ["Total (2 questions),6", "Total,=SUM(B2:B3)", "Total:,2 questions"])
def test_a_closing_total_may_count_its_rows_or_hold_a_formula(tmp_path, total):
    (file := tmp_path / "rows.csv").write_text(f"question,answer\n1+1?,2\n2+2?,4\n{total}\n")
    assert pairs(file) == [("1+1?", "2"), ("2+2?", "4")]


def test_latex_with_single_backslashes_in_json_is_named(tmp_path, caplog):
    file, typed = tmp_path / "rows.jsonl", r'{"prompt": "Half?", "answer": "\frac{1}{2}"}'
    file.write_text('{"prompt": "a\\tb", "answer": "1"}\n' + typed)
    with pytest.raises(ConfigError, match=r"rows\.jsonl, line 2: .*as in \\\\frac"):
        load(file)
    doubled = json.dumps({"prompt": r"2 \times 3", "answer": r"\boxed{6}"})
    file.write_text(doubled)
    assert pairs(file) == [(r"2 \times 3", r"\boxed{6}")]
    assert not caplog.messages
    file.write_text(f"{doubled}\n{typed}")
    assert len(load(file)) == 2
    assert "line 2: JSON reads the \\f of \\frac" in caplog.text


def test_a_key_typed_twice_with_two_values_is_named(tmp_path):
    (file := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "1", "answer": "1"}')
    assert pairs(file) == [("a", "1")]
    file.write_text('{"prompt": "a"}\n{"prompt": "b", "answer": "1", "answer": "one"}')
    with pytest.raises(ConfigError, match=r"rows\.jsonl, line 2: the key 'answer' stands twice"):
        load(file)
