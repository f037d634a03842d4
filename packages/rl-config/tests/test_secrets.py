"""Secrets in settings: how they are stored, and that messages lack them."""

import pytest

from rl_config import ConfigError, load_config, to_yaml
from rl_config.loading import load_stored
from rl_config.storage import stored
from rl_config.support import redaction
from rl_config.support.endpoints import read_api_key
from rl_config.support.redaction import redacted, remember, without_keys

KEY = "zq-made-up-7391046285"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_keys", set())
    monkeypatch.setattr(redaction, "_values", set())
    monkeypatch.setattr(stored, "_templates", {})


def function(kwargs):
    return {"reward": {"functions": [{"name": "exact_match", "kwargs": kwargs}]}}


def service(url):
    return {"reward": {"services": [url]}}


FROM_THE_ENVIRONMENT = [
    function({"anything": "${oc.env:PLANTED}"}),
    function({"headers": [{"X": "Bearer ${oc.env:PLANTED}"}]}),
    function({"a": "${oc.env:PLANTED}", "b": "again ${.a}"}),
    function({"api_key": f"${{oc.env:PLANTED,{KEY}}}"}),
    function("${oc.create:{a: ${oc.env:PLANTED}}}"),
    service("http://127.0.0.1:1/${oc.env:PLANTED}/score"),
    service("http://127.0.0.1:1/score?code=${oc.env:PLANTED}"),
    {"rollout": {"backend": "external", "urls": "http://127.0.0.1:1/${oc.env:PLANTED}"}},
    {"data": {"chat_template_kwargs": {"user": "${oc.env:PLANTED}"}}},
]
AS_IT_IS = [
    function({"api_key": KEY}),
    function({"judge_token": KEY}),
    function({"headers": {"X-Mine": f"Bearer {KEY}"}}),
    function({"database": f"postgres://me:{KEY}@127.0.0.1/scores"}),
    function({"database": f"postgresql+psycopg2://me:{KEY}@127.0.0.1/scores"}),
    function({"api_key": f"${{oc.env:UNSET_KEY,{KEY}}}"}),
    function({"judge": f"${{oc.env:UNSET_KEY,{KEY}}}"}),
    service(f"http://127.0.0.1:1/score?code={KEY}"),
    service(f"${{oc.env:UNSET_ADDRESS,http://127.0.0.1:1}}/score?code={KEY}"),
]


@pytest.mark.parametrize("settings", FROM_THE_ENVIRONMENT + AS_IT_IS, ids=str)
def test_a_key_is_not_stored_and_not_said(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", KEY)
    config = load_config(load_config(settings))
    (file := tmp_path / "config.yaml").write_text(to_yaml(config))
    assert KEY not in file.read_text()
    assert str(ConfigError(f"Refused {KEY} and {KEY[5:-2]}...")) == "Refused *** and ***"
    if settings in FROM_THE_ENVIRONMENT:
        assert load_config(file) == config
    monkeypatch.delenv("PLANTED")
    with pytest.raises(ConfigError, match="can't be resolved"):
        load_config(file)
    assert load_stored(file).trainer == config.trainer


@pytest.mark.parametrize("name", ["dbPassword", "clientSecret", "openaiApiKey", "PGPASSWORD"])
def test_a_name_marks_a_key_in_any_case(name):
    assert "correct horse" not in to_yaml(load_config(function({name: "correct horse"})))


def test_other_settings_are_stored_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", "owner/model-1234567890")
    kwargs = {"answer_key": "solution", "eos_token": "</s>", "page": "https://127.0.0.1/a", "text": r"\${x}"}
    config = load_config({"model": {"path": "${oc.env:MODEL}"}, **function(kwargs)})
    (file := tmp_path / "config.yaml").write_text(to_yaml(config))
    monkeypatch.delenv("MODEL")
    assert load_config(file) == load_stored(file) == config


def test_messages_lose_queries_and_the_environments_keys_and_samples_only_whole_keys(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    remember("none")
    assert redacted(f"'http://me:pw@127.0.0.1/v1?a=b' got {KEY}") == "'http://***@127.0.0.1/v1?***' got ***"
    assert redacted("db+pg8000://me:pw@127.0.0.1 s3://a/b?c") == "db+pg8000://***@127.0.0.1 s3://a/b?***"
    assert redacted("nonetheless none") == "nonetheless ***"
    assert without_keys({"a": [f"none, http://x/?q={KEY}", 1]}) == {"a": ["none, http://x/?q=***", 1]}


def test_a_key_in_the_place_of_its_variables_name_is_not_repeated(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", key := "zq_lettersAlone")
    with pytest.raises(ConfigError, match="is the value of one") as error:
        read_api_key(key, "rollout")
    assert key not in str(error.value)
