"""Small run folders, and ways to see what a command did to one."""

import os
import shutil
from hashlib import sha256
from itertools import count
from pathlib import Path

from forkwise.storage.manifest import Manifest
from tests.commands import read_rows, read_stages

RELEASED = Path(__file__).parent / "released"  # a finished and a paused run of release 0.1
TINY = ["stages.sft.steps=3", "stages.grpo.steps=1", "eval.problems=2", "wandb.mode=disabled"]
ONE_MORE = "stages.more={kind: sft, steps: 2, batch_size: 2, learning_rate: 0.01}"

_STRIDE = int(os.environ.get("FORKWISE_KILL_STRIDE", "41"))  # 1 tries every moment of a kill


def command(folder, *settings, name="run"):
    return [name, "smoke", f"run.dir={folder}", *TINY, *settings]


def copy(folder, target):
    """As `cp -r` does: the times are new."""
    return shutil.copytree(folder, target, symlinks=True, copy_function=shutil.copyfile)


def contents(folder):
    """Each file's bytes, and where each link points."""
    return {
        path.relative_to(folder).as_posix(): path.readlink() if link else path.read_bytes()
        for path in folder.rglob("*")
        if (link := path.is_symlink()) or path.is_file()
    }


def state(folder):
    """The contents, and when each file and folder was last written."""
    return contents(folder), {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def put(folder, *names):
    """Files of the user's. Returns their contents."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my {name}")
    return {name: f"my {name}".encode() for name in names}


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def edit(path):
    with path.open("ab") as file:
        file.write(b"\n# mine\n")


def flip(path):
    """One bit of the last tensor, which leaves the file's length and its header whole."""
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)


def assert_same_run(folder, expected):
    """The same models, byte for byte, and the same scores, metrics, answers and traces."""

    def results(run):
        patterns = ("**/model/**/*.*", "initial/*", "traces/*.jsonl", "stages/*/*.json*")
        paths = [path for pattern in patterns for path in run.glob(pattern)]
        paths = [path for path in paths if "-at-" not in str(path.relative_to(run))]
        # An alarm averages over fewer steps in a stage that is very short.
        loose = ("seconds", "answer_seconds", "step_time", "reused", "alarm")
        rows = [*read_stages(run), *read_rows(run / "metrics.jsonl")]
        untimed = [{key: row[key] for key in row if not key.startswith(loose)} for row in rows]
        samples = sorted(path.relative_to(run) for path in run.glob("stages/*/samples/*.jsonl"))
        digests = {path.relative_to(run): sha256(path.read_bytes()).digest() for path in paths}
        return digests, untimed, samples

    for found, wanted in zip(results(folder), results(expected), strict=True):
        assert found == wanted
    assert not [*folder.rglob("*.partial")]


def states_of_a_kill(monkeypatch, folder, function, target):
    """Copies of `folder` just before or after a record is saved, while `function` is running.

    Returns a list that a command fills. `function` is a module and the name of a function in it.
    """
    states, active, save, plain = [], [], Manifest.save, getattr(*function)

    moments = count()

    def note():
        if active and next(moments) % _STRIDE == _STRIDE // 2:
            states.append(copy(folder, target / str(len(states))))

    def saving(*arguments):
        note()
        save(*arguments)
        note()

    def watched(*arguments, **options):
        active.append(True)
        plain(*arguments, **options)
        active.clear()

    monkeypatch.setattr(Manifest, "save", saving)
    monkeypatch.setattr(*function, watched)
    return states
