import functools
import os

import pytest

from rl_config import ConfigError, load_config

TEXT = "data:\n  system_prompt: |\n    Sois brève, “é”\n    5 €\n  train: é (2).csv\nactor: {optimizer: {lr: 1E-5}}\n"
KWARGS = "reward:\n functions:\n - name: a\n   kwargs:\n"


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        (file := tmp_path / "a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file, overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encodings_and_line_ends(load, tmp_path, encoding, line_end):
    config = load(TEXT.replace("\n", line_end).encode(encoding))
    assert (config.data.system_prompt, config.actor.optimizer.lr) == ("Sois brève, “é”\n5 €\n", 1e-5)
    assert config.data.train == [f"{tmp_path}/é (2).csv"]


def test_overrides_from_a_windows_script(load):
    prompt = os.fsdecode("data.system_prompt=brève\r".encode())
    config = load("", "\ufeffdata.prompt_key=q\r", prompt, "trainer.steps=3\r")
    assert (config.data.prompt_key, config.data.system_prompt, config.trainer.steps) == ("q", "brève", 3)


def test_digits_in_another_base_stay_text(load):
    key = "reward.functions.0.kwargs"
    config = load(KWARGS + "    {a: &x 007, b: [1:30, NA, *x, 0, 0.5]}", f"{key}.c=007", f"{key}.d=[007, 7]")
    expected = {"a": "007", "b": ["1:30", "NA", "007", 0, 0.5], "c": "007", "d": ["007", 7]}
    assert config.reward.functions[0].kwargs == expected


def doubling(form):
    return (
        KWARGS
        + "    k0: &k0 x\n"
        + "".join(f"    k{n + 1}: &k{n + 1} {form.replace('@', f'k{n}')}\n" for n in range(25))
    )


REFUSED = {
    "size": ("#" * (1 << 20) + "\n", "larger than 1 MiB"),
    "depth": ("model: " + "[" * 100_000, "line 1: .* 32 levels"),
    "aliases": (doubling("[*@, *@]"), "more than 10,000 values"),
    "relative": (doubling("'${.@}${.@}'"), "more than 10,000 values"),
    "absolute": (doubling("'${reward.functions[0].kwargs.@}${oc.select:.@}'"), "more than 10,000 values"),
    "lists": (doubling("['${..@}', '${..@}']"), "10,000 values"),
    "space": ("model:\n  path:\xa0a", "line 2: a no-break space"),
    "mixed": ("# café\n".encode() + "# café".encode("cp1252"), "line 2: not UTF-8 text. Save it as UTF-8"),
    "legacy": ("data: {system_prompt: Łódka}".encode("cp1250"), "line 1: not UTF-8"),
    "quoted": ("trainer: {steps: '5'}", "without quotes"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(load, name):
    content, expected = REFUSED[name]
    with pytest.raises(ConfigError, match=expected):
        load(content)


def test_the_limits_hold_for_overrides_and_mappings(load):
    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    for source, overrides in [(None, ["data.train=" + "[" * 5000]), ({"data": {"train": deep}}, [])]:
        with pytest.raises(ConfigError, match="32 levels"):
            load_config(source, overrides)
    assert len(load(f"data: {{train: [{'a.csv, ' * 300}], val: '${{data.train}}'}}").data.val) == 300
