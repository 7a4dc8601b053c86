"""Small run folders, and ways to see what a command did to one."""

import shutil
from pathlib import Path

RELEASED = Path(__file__).parent / "released"  # a finished and a paused run of release 0.1
TINY = ["stages.sft.steps=3", "stages.grpo.steps=1", "eval.problems=2", "wandb.mode=disabled"]
ONE_MORE = "stages.more={kind: sft, steps: 2, batch_size: 2, learning_rate: 0.01}"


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
