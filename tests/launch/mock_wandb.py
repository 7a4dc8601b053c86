"""As much of W&B's server as its real client needs to log runs and artifacts."""

import json
import re
import threading
from dataclasses import dataclass, field

from tests.servers import Handler


@dataclass
class Wandb:
    runs: list = field(default_factory=list)  # what each run was started with
    committed: int = 0  # artifacts
    upload_seconds: float = 0  # for each file of an artifact
    closing: threading.Event = field(default_factory=threading.Event)


class WandbHandler(Handler):
    def do_POST(self):
        body = self.body()
        if self.path != "/graphql":
            return self.reply({})
        request = json.loads(body)
        asked = re.search(r"\{\s*(\w+)", request["query"])[1]
        return self.reply({"data": {asked: self.answer(asked, request.get("variables") or {})}})

    def do_PUT(self):
        self.body()
        if self.path == "/artifact":
            self.server.state.closing.wait(self.server.state.upload_seconds)
        self.reply({})

    def answer(self, asked, given):
        state, project = self.server.state, {"name": "any", "entity": {"name": "me"}}
        file = {"uploadUrl": f"{state.url}/file", "uploadHeaders": []}
        match asked:
            case "viewer":
                return {"id": "1", "entity": "me"}
            case "upsertBucket":
                state.runs += [given] * bool(given["host"])
                return {"bucket": {"id": "1", "name": given["name"], "project": project}}
            case "createRunFiles":
                return {"files": [file | {"name": name} for name in given["files"]]}
            case "createArtifact":
                return {"artifact": {"id": "1", "state": "PENDING"}}
            case "createArtifactManifest":
                return {"artifactManifest": {"id": "1", "file": file}}
            case "createArtifactFiles":
                node = {"uploadUrl": f"{state.url}/artifact", "artifact": {"id": "1"}}
                return {"files": {"edges": [{"node": node}]}}
            case "commitArtifact":
                state.committed += 1
                return {}
            case "artifact":
                return _ARTIFACT
        return None


_ARTIFACT = {
    **dict.fromkeys(("id", "digest", "createdAt", "commitHash"), "1"),
    **dict.fromkeys(("versionIndex", "ttlDurationSeconds", "size", "fileCount"), 1),
    **dict.fromkeys(("description", "metadata", "historyStep", "updatedAt")),
    "artifactSequence": {"name": "model", "project": None},
    "artifactType": {"name": "model"},
    "ttlIsInherited": True,
    "state": "COMMITTED",
    "tags": [],
    "aliases": [],
}
