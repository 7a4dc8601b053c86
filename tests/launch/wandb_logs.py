"""Reading offline W&B runs back."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record


@dataclass
class OfflineRun:
    folder: Path
    records: list

    @property
    def head(self):
        return next(record.run for record in self.records if record.HasField("run"))

    def logged(self, key):
        items = [item for record in self.records for item in record.history.item]
        return [json.loads(i.value_json) for i in items if (i.key or i.nested_key[0]) == key]

    def models(self):
        return [record.artifact for record in self.records if record.artifact.type == "model"]


def wandb_runs(folder, kind="offline-run"):
    logs = folder.glob(f"wandb/{kind}-*/run-*.wandb")
    runs = [OfflineRun(log.parent, list(_records(log))) for log in logs]
    return {run.head.display_name: run for run in runs}


def _records(path):
    """A log has blocks of 32 KiB, with a 7-byte header on the file and on each chunk."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # whole, or the last of several
            yield Record.FromString(record)
            record = b""
