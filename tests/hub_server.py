"""The parts of the Hub's HTTP interface that the real client uses, on loopback."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_test"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.commits, self.downloads = {}, {}, 0, []
        self.public, self.heads = set(), {}  # the repositories that anyone can see; each one's last commit
        self.before_commit = lambda: None
        self.commit_failures = []  # the statuses of the next commits
        self.xet_failures, self.xet_bytes = (
            0,
            0,
        )  # the next uploads that Xet answers with 503; what has arrived
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/xet/"):
            return self.xet(path, body)
        if "/xet-write-token/" in path:
            access = {"casUrl": f"{hub.url}/xet", "accessToken": "xet", "exp": 2**31 - 1}
            names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
            return self.reply(access, headers=zip(names, access.values(), strict=True))
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        if (self.command == "POST" or "whoami" in path) and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/whoami-v2":
            return self.reply({"name": "tester", "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": "write"}}})
        if path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request.get('organization') or 'tester'}/{request['name']}"
            if repo in hub.repos:
                return self.reply({"error": "You already created this repo", "url": f"{hub.url}/{repo}"}, 409)
            hub.repos[repo] = {}
            if not request.get("private") and request.get("visibility") != "private":
                hub.public.add(repo)
            return self.reply({"url": f"{hub.url}/{repo}"})
        if path.endswith("/info/lfs/objects/batch"):
            blobs = json.loads(body)["objects"]
            actions = [blob | {"actions": {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}} for blob in blobs]
            return self.reply({"transfer": "basic", "objects": actions})

        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        if not match or match[1] not in hub.repos:
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        files, action = hub.repos[match[1]], match[2]
        revision = hub.heads.get(match[1], "0" * 40)
        if action in (None, "revision"):
            facts = {"id": match[1], "sha": revision, "private": match[1] not in hub.public}
            return self.reply(facts | {"siblings": [{"rfilename": name} for name in files]})
        if action == "tree":
            return self.reply([{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files])
        if action == "preupload":
            hub.xet_failures -= 1
            modes = [
                (file["path"], "lfs" if file["size"] > 50_000 else "regular") for file in json.loads(body)["files"]
            ]
            return self.reply(
                {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes]}
            )
        if action == "commit":
            return self.commit(match[1], body)
        hub.downloads.append(match[3])
        content = files[match[3]]
        return self.reply(content, headers={"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": revision})

    def xet(self, path, body):
        """Xet's storage, which only counts what it is sent."""
        hub = self.server
        if self.command != "POST" or not re.match("/xet/v1/(xorbs|shards)", path):
            return self.reply({}, 404)
        if "/xorbs/" in path and hub.xet_failures >= 0:
            return self.reply({}, 503)
        hub.xet_bytes += len(body)
        return self.reply({"was_inserted": True, "result": 1})

    def commit(self, repo, body):
        hub = self.server
        if hub.commit_failures:
            return self.reply({"error": "Not now"}, hub.commit_failures.pop(0))
        hub.before_commit()
        for line in map(json.loads, body.splitlines()):
            kind, file = line["key"], line["value"]
            if kind == "header" and file.get("parentCommit") not in (None, hub.heads.get(repo, "0" * 40)):
                return self.reply({"error": "A commit has happened since"}, 412)
            if kind == "deletedFile":
                del hub.repos[repo][file["path"]]
            elif kind != "header":
                content = (
                    hub.blobs.get(file["oid"], file["oid"]) if kind == "lfsFile" else base64.b64decode(file["content"])
                )
                hub.repos[repo][file["path"]] = content
        hub.commits += 1
        hub.heads[repo] = f"{hub.commits:040x}"
        return self.reply(
            {"commitUrl": f"{hub.url}/{repo}/commit/{hub.commits:040x}", "commitOid": f"{hub.commits:040x}"}
        )

    do_GET = do_HEAD = do_POST = do_PUT = route
