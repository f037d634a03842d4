"""A key in each place that can take one, with code and servers that say it back. Nothing may keep or print it."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rl_trainer.run.files import read_lines
from run_fixtures import offline_loggers  # noqa: F401

pytestmark = pytest.mark.usefixtures("offline_loggers")

PLACES = ("kwargs", "header", "path", "query", "given_query", "variable", "override", "own", "template", "servers")
REWARD = """
import os

def score(completion, answer, **settings):
    if answer == "1":
        raise ValueError(f"Refused {[settings['x'], settings]} {os.environ['OWN_TOKEN']}")
    return len(set(completion))
"""


class Echo(BaseHTTPRequestHandler):
    """Scores most samples, and refuses those of one prompt with the request's own path and key."""

    def do_POST(self):
        refused = b"1+1" in self.rfile.read(int(self.headers["Content-Length"]))
        body = (f"no {self.path} for {self.headers['Authorization']}" if refused else '{"score": 1}').encode()
        self.send_response(400 if refused else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_no_file_and_no_output_holds_a_key_and_rotated_keys_resume(rl, project, address, monkeypatch, caplog, snapshot):
    import wandb

    caplog.set_level(logging.INFO)
    (project / "echo.py").write_text(REWARD)
    config = json.loads((project / "config.yaml").read_text())
    kwargs = {"x": "${oc.env:KWARGS}", "headers": {"X": "Key ${oc.env:HEADER}"}}
    config["reward"]["functions"] = [{"name": "echo.py:score", "kwargs": kwargs}]
    config["reward"]["services"] = [{"url": address, "api_key_env": "VARIABLE", "retries": 0}]
    config["data"]["chat_template_kwargs"] = {"unused": "${oc.env:TEMPLATE}"}
    config["trainer"] |= {"prompts_per_step": 6, "loggers": ["wandb", "mlflow", "tensorboard"]}
    (project / "config.yaml").write_text(json.dumps(config))
    planted, said = [], []

    def found_in(data):
        return any(key[-12:].encode() in data for key in planted)

    def call(command, *more, turn, status=0):
        keys = {
            place: f"zq{turn}{number}-{7 ** (40 + 10 * turn + number):x}"[:24] for number, place in enumerate(PLACES)
        }
        planted.extend(keys.values())
        for place, key in keys.items():
            if place not in ("override", "given_query"):
                monkeypatch.setenv({"own": "OWN_TOKEN", "path": "IN_PATH"}.get(place, place.upper()), key)
        url = f"{address}/${{oc.env:IN_PATH}}?a=${{oc.env:QUERY}}&b={keys['given_query']}"
        overrides = f"reward.functions.0.kwargs.api_key={keys['override']}", f"reward.services.0.url={url}"
        found, *output = rl(command, "config.yaml", *overrides, *more)
        said.extend(output)
        assert found == status, output

    call("train", "trainer.steps=1", turn=0)
    call("train", "trainer.steps=2", turn=1)
    call("train", "trainer.seed=1", turn=2, status=2)
    call("eval", turn=2)
    call("train", "trainer.mode=rollout_only", "trainer.steps=1", "trainer.output_dir=sampled", turn=2)
    external = "rollout={backend: external, urls: '" + address + "/${oc.env:SERVERS}', api_key_env: VARIABLE}"
    call("train", external, "trainer.output_dir=external", turn=2, status=2)
    wandb.teardown()
    for place in ("KWARGS", "HEADER", "IN_PATH", "QUERY", "VARIABLE", "TEMPLATE"):
        monkeypatch.delenv(place)
    for command in ("export", "report"):
        status, *output = rl(command, "run")
        said.extend(output)
        assert status == 0, output

    errors = "".join(line["error"] or "" for line in read_lines(project / "run/samples/step-000002.jsonl"))
    assert "Refused ['***'" in errors
    assert "for Bearer ***" in errors
    assert "${oc.env:KWARGS}" in (project / "run/config.yaml").read_text()
    written = snapshot(project) | {"output": "".join([*said, caplog.text]).encode()}
    assert any(name.endswith(".wandb") for name in written)
    assert any(name.startswith("mlruns") for name in written)
    leaks = {(name, line[:200]) for name, data in written.items() for line in data.splitlines() if found_in(line)}
    assert not leaks
