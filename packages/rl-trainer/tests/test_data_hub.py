"""Data sets on a hub, which is a server on this machine that answers as the real one does."""

import gzip
import hashlib
import http.server
import io
import json
import os
import re
import subprocess
import sys
import threading
from importlib.metadata import version
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

COMMIT = "a" * 40
TABLE = b"q,answer\na,007\nb,NA\nc,1.50\nTotal,8.5\n"
LINES = b'{"q": "a", "answer": 5}\n{"q": "b", "answer": 0.5}\n{"q": "c", "answer": "2024-03-05"}\n'
CARD = b"""---
configs:
- {config_name: bare, data_files: bare.csv, column_names: [q, answer]}
- {config_name: other, data_files: other.csv}
---
"""


def parquet(answers, feature=None):
    metadata = feature and {"huggingface": json.dumps({"info": {"features": {"answer": feature}}})}
    pyarrow.parquet.write_table(pyarrow.table({"answer": answers}, metadata=metadata), file := io.BytesIO())
    return file.getvalue()


def named_splits(*names):
    return {f"{name}.jsonl": b"".join(b'{"answer": "%s%d"}\n' % (name.encode(), n) for n in range(2)) for name in names}


SETS = {
    "full": named_splits("train", "validation", "test"),
    "two": named_splits("train", "test"),
    "table": {"train.csv": TABLE},
    "prefetched": {"train.csv": TABLE},
    "converted": {"train.csv": TABLE},
    "lines": {"train.jsonl.gz": gzip.compress(LINES)},
    "card": {"README.md": CARD, "bare.csv": b"a,007\n", "other.csv": b"q;answer\na;1,5\n"},
    "listed": {"train.parquet": parquet([[1]], {"_type": "List", "feature": {"_type": "Value", "dtype": "int64"}})},
    "future": {"train.parquet": parquet([1], {"_type": "OfALaterVersion"})},
    "typed": {"train.parquet": parquet(pyarrow.array([0.1], pyarrow.float32()))},
}
READ = {
    ("owner/full", "data.train"): ["train0", "train1"],
    ("owner/full", "data.val"): ["validation0", "validation1"],
    ("owner/two", "data.val"): ["test0", "test1"],
    ("owner/full:test[:50%]+train[-1:]", "data.train"): ["test0", "train1"],
    ("owner/full:default:train[1:]", "data.val"): ["train1"],
    ("owner/table", "data.train"): ["007", "NA", "1.50"],
    ("owner/lines", "data.train"): [5, 0.5, "2024-03-05"],
    ("owner/card:bare:train", "data.train"): ["007"],
    ("owner/card:other:train", "data.train"): ["1,5"],
    ("owner/typed", "data.train"): [0.1],
}
REFUSED = {
    ("owner/table", "data.val"): "has no split validation or test, only train",
    ("owner/table:dev", "data.val"): "can't be loaded from the hub",
    ("owner/table:other:train", "data.val"): "can't be loaded from the hub",
    ("owner/none:train", "data.train"): "can't be loaded from the hub",
}
# A process of its own, because `datasets` reads its address and cache folder at import.
READER = """
import json, shutil, sys
import datasets, huggingface_hub
from rl_config import ConfigError
from rl_trainer.data import read_rows

datasets.config.USE_PARQUET_EXPORT = False  # It would ask a second host.

def read(sources, key):
    try:
        return [row.values["answer"] for row in read_rows(sources, key)]
    except ConfigError as error:
        return str(error)

asked = json.loads(sys.argv[1])
newer = [read([f"owner/{name}"], "data.train") for name in ("listed", "future")]
online = [read([source], key) for source, key in asked]
for name in "prefetched", "converted":
    datasets.load_dataset(f"owner/{name}")
shutil.rmtree(f"{huggingface_hub.constants.HF_HUB_CACHE}/datasets--owner--converted", ignore_errors=True)
datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
offline = [read([source], key) for source, key in asked]
earlier = [read([f"owner/{name}"], "data.train") for name in ("prefetched", "converted")]
narrow = datasets.Dataset.from_dict({"answer": [2.7]}, datasets.Features(answer=datasets.Value("float32")))
print(json.dumps([online, offline, earlier, read(narrow, "data.train"), newer]))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        found = re.fullmatch(
            r"(?:/api)?/datasets/owner/(\w+)(?:/([\w-]+)/\w+/?(.*))?", unquote(urlsplit(self.path).path)
        )
        if not found or found[1] not in SETS:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        name, action, path = found.groups()
        files = SETS[name]
        listing = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0" * 40} for file in files]
        if action == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()).get("paths", [])
            return self.send(200, json.dumps([entry for entry in listing if entry["path"] in wanted]).encode())
        if action == "resolve" and path in files:
            return self.send(200, files[path], {"ETag": hashlib.sha256(files[path]).hexdigest()})
        if path:
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
        return self.send(200, json.dumps(listing if action == "tree" else info).encode())

    do_HEAD = do_POST = do_GET

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not re.match("(?i)HF_|TRANSFORMERS_|.*_proxy$", k)}
        environment |= {
            "HF_HOME": str(folder / "hf"),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", READER, json.dumps([*READ, *REFUSED])]
        try:
            output = subprocess.check_output(command, cwd=folder, env=environment)
        finally:
            server.shutdown()
    return dict(zip(("online", "offline", "earlier", "in memory", "newer"), json.loads(output), strict=True))


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_set_reads_as_its_files_do(results, mode):
    assert repr(results[mode][: len(READ)]) == repr(list(READ.values()))
    for message, ((source, key), expected) in zip(results[mode][len(READ) :], REFUSED.items(), strict=True):
        assert message.startswith(f"{key}: {source} ")
        assert expected in message


def test_a_set_that_datasets_has_cached_is_never_read_with_guessed_types(results):
    prefetched, converted = results["earlier"]
    if version("datasets").startswith("2."):  # It keeps no files in the hub's cache.
        assert "only a converted copy is cached" in prefetched
    else:
        assert prefetched == ["007", "NA", "1.50"]
    assert "only a converted copy is cached" in converted


def test_a_set_that_needs_a_newer_datasets_says_so(results):
    listed, future = results["newer"]
    advice = f"datasets {version('datasets')} can't read. Upgrade it"
    assert advice in future
    assert advice in listed if int(version("datasets").split(".")[0]) < 4 else listed == [[1]]


def test_a_set_in_memory(results):
    assert results["in memory"] == [2.7]
