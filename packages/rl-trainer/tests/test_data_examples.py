import pytest

from rl_config import ConfigError, DataConfig
from rl_trainer.data import Example, read_rows, to_examples

USER = {"role": "user", "content": "a"}
ASSISTANT = {"role": "assistant", "content": "b"}


def examples(*rows, prompt_required=True, **settings):
    return to_examples(read_rows(rows, "data.train"), DataConfig(**settings), prompt_required=prompt_required)


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "answer"),
    [
        ({"text": "t", "question": " q ", "solution": "long", "answer": 0}, {}, " q ", 0),
        ({"messages": [USER, ASSISTANT, USER]}, {}, [USER, ASSISTANT, USER], None),
        ({"prompt": None, "query": "q", "answer": None, "label": 1}, {}, "q", 1),
        ({"instruction": "i", "input": ""}, {}, "i", None),
        ({"prompt": "p", "answer": "1", "q": "mine", "a": "2"}, {"prompt_key": "q", "answer_key": "a"}, "mine", "2"),
        ({"answer": "Jeopardy"}, {"prompt_key": "answer"}, "Jeopardy", None),
        ({"completion": "c", "answer": "1"}, {"prompt_required": False}, "", "1"),
        ({"completion": "c"}, {"prompt_required": False, "prompt_key": "q"}, "", None),
        ({"completion": "c", "prompt": "p"}, {"prompt_required": False}, "p", None),
    ],
)
def test_columns(row, settings, prompt, answer):
    assert examples(row, **settings) == [Example(prompt, answer, row, "data.train, row 1")]


def test_a_column_is_also_there_under_its_plain_name():
    row = {"Problem": "p", "Ground Truth": "1", "ID": 1, "id": 2}
    assert examples(row) == [Example("p", "1", row | {"problem": "p", "ground_truth": "1"}, "data.train, row 1")]


def test_each_source_has_its_own_columns(tmp_path):
    (tmp_path / "a.csv").write_text("question,label\nq,1\n")
    (tmp_path / "b.csv").write_text("prompt\np\n")
    found = examples(tmp_path / "a.csv", tmp_path / "b.csv")
    assert [(example.prompt, example.answer) for example in found] == [("q", "1"), ("p", None)]


@pytest.mark.parametrize(
    ("rows", "settings", "expected"),
    [
        ([{"prompt": "a"}, {"question": "b"}], {}, "row 2: this row lacks the column 'prompt'"),
        ([{"prompt": "a", "label": 1}, {"prompt": "b", "answer": 2}], {}, "row 1: this row lacks the column 'answer'"),
        ([{"a": 1, "b": 2}], {}, "no prompt .* columns are: a, b.* data.prompt_key"),
        ([{"prompt": "a"}], {"prompt_key": "q"}, "no column 'q', which data.prompt_key names"),
        ([{"prompt": "a"}], {"answer_key": "a"}, "no column 'a', which data.answer_key names"),
        ([{"instruction": "Translate", "input": "Hallo"}], {}, "half a prompt"),
    ],
)
def test_missing_and_ambiguous_columns(rows, settings, expected):
    with pytest.raises(ConfigError, match=expected):
        examples(*rows, **settings)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (" \n", "is empty"),
        (None, "is empty"),
        ([], "is empty"),
        ([{"role": "user", "content": ""}], "is empty"),
        (7, "must be text or a list of messages"),
        (["a"], "message 1 is 'a'"),
        ([USER, {"role": "user", "content": None}], "message 2"),
        ([{"from": "human", "value": "a"}], "`role` and `content`"),
        ([USER, ASSISTANT], "ends with an assistant message"),
        ("cut \ud83d", "surrogate"),
    ],
)
def test_a_bad_prompt_names_its_row(prompt, expected):
    with pytest.raises(ConfigError, match=f"row 2: the prompt in column 'prompt' .*{expected}"):
        examples({"prompt": "fine"}, {"prompt": prompt})
