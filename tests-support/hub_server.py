"""A server on loopback that answers the hub's client as the hub does, for what an upload and a download need."""

import base64
import contextlib
import hashlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_" + "t0k3n" * 7


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.large_files = {}, {}
        self.revisions = set()
        """Those of which a file was asked for."""

    def server_bind(self):
        """The standard one looks up this machine's name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """Points the client in this process to a new server, and to nothing else."""
    with Hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_TOKEN_PATH": str(cache / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path).path.strip("/").split("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match parts:
            case _ if parts[0] != "large" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
                self._send({"error": f"Invalid credentials: {self.headers.get('Authorization')}"}, 401)
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = f"{asked['organization'] or 'me'}/{asked['name']}"
                status = 409 if name in hub.repositories else 200
                private = asked.get("visibility") == "private" or asked.get("private") is True
                hub.repositories.setdefault(name, Repository(private))
                self._send({"url": f"{hub.url}/{name}"}, status)
            case ["api", "validate-yaml"]:
                self._send({})
            case ["api", "models", owner, name, *rest]:
                self._about(f"{owner}/{name}", rest, body)
            case [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for own in objects:
                    own["actions"] = {"upload": {"href": f"{hub.url}/large/{own['oid']}"}}
                self._send({"objects": objects})
            case ["large", checksum]:
                hub.large_files[checksum] = body
                self._send({})
            case [owner, name, "resolve", revision, *path]:
                hub.revisions.add(revision)
                own = hub.repositories[f"{owner}/{name}"]
                if (contents := own.files.get("/".join(path))) is None:
                    self._send({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": own.commit})
                    return
                self._send(contents, 200, {"X-Repo-Commit": own.commit, "ETag": hashlib.sha256(contents).hexdigest()})
            case _:
                self._send({}, 404)

    do_HEAD = do_POST = do_PUT = do_GET

    def _about(self, name, rest, body):
        own = self.server.repositories[name]
        match rest:
            case ["preupload", _]:
                paths = [file["path"] for file in json.loads(body)["files"]]
                modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
                self._send({"files": [{"path": x, "uploadMode": modes[x], "shouldIgnore": False} for x in paths]})
            case ["commit", _]:
                for line in map(json.loads, body.splitlines()):
                    match line["key"], line["value"]:
                        case "file", file:
                            own.files[file["path"]] = base64.b64decode(file["content"])
                        case "lfsFile", file:
                            own.files[file["path"]] = self.server.large_files[file["oid"]]
                        case "deletedFile", file:
                            del own.files[file["path"]]
                self._send({"commitUrl": f"{self.server.url}/{name}/commit/{own.commit}", "commitOid": own.commit})
            case ["tree", _]:
                self._send([{"type": "file", "path": x, "size": len(own.files[x]), "oid": "0" * 40} for x in own.files])
            case ["tree", *_]:
                self._send({}, 404, {"X-Error-Code": "EntryNotFound"})
            case _:
                siblings = [{"rfilename": path} for path in own.files]
                self._send({"id": name, "sha": own.commit, "private": own.private, "siblings": siblings})

    def _send(self, value, status=200, headers=None):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(body), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass
