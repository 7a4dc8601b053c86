"""As much of the Hugging Face Hub as its real clients need, in memory."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import ModelCard

from tests.servers import Handler

TOKEN = "hf_" + "test" * 8
OWNER = "me"


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    private: bool = False
    tags: dict = field(default_factory=dict)  # other revisions, each a Repo

    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def entries(self, paths):
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self.files.items()
            if path in paths
        ]


@dataclass
class Hub:
    repos: dict = field(default_factory=dict)
    refuses_commits: bool = False


class HubHandler(Handler):
    def do_GET(self):
        path, body, hub = unquote(urlsplit(self.path).path), self.body(), self.server.state
        known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self.validate(ModelCard(json.loads(body)["content"]))
        if path == "/api/repos/create":
            return self.create(hub, json.loads(body), known)
        found = re.fullmatch(
            r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path
        )
        repo = found and hub.repos.get(found[1])
        if not repo or (repo.private and not known):
            return self.reply({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        name, action, revision, file = found.groups()
        if action in ("resolve", "tree", "paths-info", "revision"):
            commits = {each.commit(): each for each in (repo, *repo.tags.values())}
            if not (repo := ({"main": repo} | repo.tags | commits).get(revision)):
                return self.reply({"error": "no such"}, 404, {"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": repo.commit()}
        if action in ("auth-check", "preupload", "commit") and not name.startswith(f"{OWNER}/"):
            return self.reply({"error": "you may not write here"}, 403)
        if action == "resolve" and file in repo.files:
            data = repo.files[file]
            return self.reply(
                data, headers=headers | {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
            )
        if action == "resolve" or (action == "tree" and file):
            return self.reply(
                {"error": "no entry"}, 404, headers | {"X-Error-Code": "EntryNotFound"}
            )
        if action == "tree":
            return self.reply(repo.entries(repo.files))
        if action == "paths-info":
            return self.reply(repo.entries(parse_qs(body.decode()).get("paths", ())))
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [f | plain for f in json.loads(body)["files"]]})
        if action == "commit":
            return self.commit(hub, name, body)
        siblings = [{"rfilename": file} for file in repo.files]
        return self.reply(
            {"id": name, "sha": repo.commit(), "private": repo.private, "siblings": siblings}
        )

    do_HEAD = do_POST = do_GET

    def validate(self, card):
        for result in card.data.eval_results or ():
            if not re.fullmatch(r"([\w-]+/)?[\w.-]+", result.dataset_type):  # as the Hub does
                return self.reply({"errors": [{"message": "dataset.type is no id"}]}, 400)
        return self.reply({})

    def create(self, hub, asked, known):
        name = f"{asked['organization']}/{asked['name']}"
        if not known:  # some servers repeat what they were sent
            return self.reply({"error": f"bad token: {self.headers.get('Authorization')}"}, 401)
        if asked["organization"] != OWNER:
            return self.reply({"error": "you may not create that"}, 403)
        if name in hub.repos:
            return self.reply({"error": "it exists", "url": f"{hub.url}/{name}"}, 409)
        hub.repos[name] = Repo(private=asked.get("visibility") == "private")
        return self.reply({"url": f"{hub.url}/{name}"})

    def commit(self, hub, name, body):
        if hub.refuses_commits:
            return self.reply({"error": "storage is full"}, 403)
        repo = hub.repos[name]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
        return self.reply(
            {"commitUrl": f"{hub.url}/{name}/commit/{repo.commit()}", "commitOid": repo.commit()}
        )
