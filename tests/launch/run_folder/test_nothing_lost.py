"""Random meddling with a run folder between random commands. Nothing of worth may be lost."""

import json
from contextlib import suppress
from random import Random

import pytest

from tests.commands import call, stop_at
from tests.launch.folders import ONE_MORE, RELEASED, command, contents, copy, cut, edit, flip

STRANGE = [
    *("LICENSE", ".DS_Store", ".git/HEAD", "README.md", "model-q4.gguf", "model.safetensors"),
    *("keep/progress.json", "1/notes", "checkpoints/keep/a", "job.pickle", "whole/a", "a b\n*"),
    *(f"{name}.{end}/a" for name in ("model", "export", "initial") for end in ("old", "partial")),
    *(f"{name}.partial" for name in ("report.html", "summary.json", "config.yaml", "job.sh")),
]
# These two are read and then added to, so an edit lives on in a longer file.
AMENDED = ("summary.json", "metrics.jsonl")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start") / "run"
    assert (call(*command(folder)), call("export", folder)) == (0, 0)
    return folder


class Meddler:
    """It keeps its own list of the user's files and of the finished models."""

    def __init__(self, folder, seed, settings):
        self.folder, self.rng, self.settings = folder, Random(seed), settings
        self.mine, self.models, self.undo = {}, set(), {}
        self.note_models()

    def note_models(self):
        with suppress(OSError, ValueError):
            for stage in json.loads((self.folder / "summary.json").read_text())["stages"]:
                if (name := f"{stage['model']}/model.safetensors") not in self.mine:
                    self.models.add((self.folder / name).read_bytes())

    def pick(self, wanted):
        """By the name's place in a sorted list, so that a seed always picks the same."""
        paths = sorted(p for p in self.folder.rglob("*") if wanted(p) and not p.is_symlink())
        return self.rng.choice(paths)

    def drop(self):
        places = [
            self.pick(lambda p: p.is_dir()),
            *(self.folder / n for n in ("", "model", "export")),
        ]
        path = self.rng.choice(places) / self.rng.choice(STRANGE)
        if path.exists() or path.is_symlink() or any(up.is_file() for up in path.parents):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.rng.random() < 0.2:
            path.symlink_to(self.folder / "config.yaml")
        else:
            path.write_bytes(self.rng.randbytes(20))
        self.claim(path)

    def spoil(self):
        path = self.pick(lambda p: p.is_file() and p.stat().st_size > 8)
        files = (p for p in self.folder.rglob("*") if not p.is_symlink())
        linked = [p for p in files if p.samefile(path)]  # a merge may share its stage's weights
        for each in linked:
            self.undo.setdefault(each, (each.read_bytes(), self.mine.get(self.name(each))))
        self.rng.choice([cut, edit, flip])(path)
        for each in linked:
            self.claim(each)
        self.models &= set(contents(self.folder).values())  # the user may spoil the last copy

    def repair(self):
        """Without this, most commands would only be refused."""
        for path, (data, was_mine) in self.undo.items():
            path.write_bytes(data)
            self.claim(path) if was_mine else self.mine.pop(self.name(path), None)
        self.undo.clear()

    def back_up(self):
        name = self.rng.choice(["export", "model"])
        if (self.folder / name).is_dir() and not (self.folder / f"{name}.old").exists():
            self.repair()
            (self.folder / name).rename(self.folder / f"{name}.old")
            self.mine = {k: v for k, v in self.mine.items() if not k.startswith(f"{name}/")}
            self.mine |= {k: v for k, v in contents(self.folder).items() if f"{name}.old/" in k}

    def name(self, path):
        return path.relative_to(self.folder).as_posix()

    def claim(self, path):
        self.mine[self.name(path)] = contents(self.folder)[self.name(path)]

    def give_a_command(self):
        folder, settings = self.folder, self.settings
        run = ["run", "smoke", f"run.dir={folder}", *settings]
        if self.rng.random() < 0.3 and ONE_MORE not in settings:
            run.append(ONE_MORE)
        merged = ["merge", folder / "initial", folder / "stages/sft/model", "--out"]
        given = self.rng.choice(
            [
                *[run] * 3,
                *[["export", folder]] * 2,
                ["report", folder],
                [*run, "seed=1"],
                [*run, "--slurm"],
                ["synth", *run[1:]],
                [*merged, folder / self.rng.choice(["model", "export", "merged"])],
            ]
        )
        with pytest.MonkeyPatch.context() as patch:
            if self.rng.random() < 0.3:
                stop_at(patch, folder, "more", 1)
            code = call(*given)
        if given is run and code != 2:
            self.settings = run[3:]
        now = contents(folder)
        for name, content in self.mine.items():
            if name in AMENDED and code != 2:
                self.undo.pop(folder / name, None)
                assert (b"# mine" in now[name]) == (b"# mine" in content)
                self.mine[name] = now[name]  # which a refused command must leave as it is
            else:
                assert now.get(name) == content, f"{name} after {given}"
        assert self.models <= set(now.values()), given
        self.note_models()
        return code


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(15))
def test_no_file_of_the_users_and_no_finished_model_is_ever_lost(start, tmp_path, seed):
    if seed % 2:
        source, settings = RELEASED / "finished", ["wandb.mode=disabled"]
    else:
        source, settings = start, command(start)[3:]
    meddler = Meddler(copy(source, tmp_path / "run"), seed, settings)
    moves = [*[meddler.drop] * 4, meddler.spoil, meddler.spoil, meddler.back_up]
    codes = []
    for _ in range(20):
        for _ in range(2):
            meddler.rng.choice(moves)()
        codes.append(meddler.give_a_command())
        if meddler.rng.random() < 0.7:
            meddler.repair()
    assert set(codes) - {75} == {0, 2}
