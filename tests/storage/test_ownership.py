"""Outputs: what is replaced, what stays, and what a kill at any moment leaves."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from forkwise.errors import UserError
from forkwise.storage import manifest
from forkwise.storage.ownership import NotOwned, Output


def fill(output, **texts):
    with output.folder() as draft:
        for name, text in texts.items():
            (draft / name).write_text(text)


def contents(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_text() for p in folder.rglob("*") if p.is_file()
    }


def test_a_file_is_replaced_only_while_it_is_as_forkwise_wrote_it(tmp_path):
    output = Output(tmp_path / "rows.jsonl")
    output.write_text("one")
    output.write_text("two")
    assert output.path.read_text() == "two"
    output.path.write_text("owt")
    with pytest.raises(NotOwned, match=r"rows\.jsonl has changed"):
        output.write_text("three")
    output.remove()
    assert contents(tmp_path) == {"rows.jsonl": "owt"}
    with pytest.raises(NotOwned, match=r"rows\.jsonl is not forkwise's own"):
        output.check()


def test_a_folder_loses_its_old_files_and_keeps_the_users(tmp_path):
    mine = {"model.old/a": "backup", "model.partial/a": "mine", "model/.git/HEAD": "ref"}
    output = Output(tmp_path / "model")
    fill(output, a="1", b="1", edited="1")
    for name, text in (mine := mine | {"model/edited": "2"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    fill(output, a="2", c="2")
    assert contents(output.path) == {"a": "2", "c": "2", "edited": "2", ".git/HEAD": "ref"}
    with pytest.raises(NotOwned, match="edited"):
        fill(output, a="3", edited="3")
    assert (output.path / "a").read_text() == "2"
    output.remove()
    assert contents(tmp_path) == mine


@pytest.mark.parametrize("linked", ["model", "model/a"])
def test_nothing_is_replaced_through_a_link(tmp_path, linked):
    output = Output(tmp_path / "model")
    fill(output, a="1")
    (tmp_path / linked).symlink_to((tmp_path / linked).rename(tmp_path / "kept"))
    with pytest.raises(NotOwned, match=linked):
        fill(output, a="2")
    output.remove()
    assert (tmp_path / linked).is_symlink()
    assert (output.path / "a").read_text() == "1"


def test_a_large_file_is_read_once_and_once_more_after_a_copy(tmp_path, monkeypatch):
    read, plain = [], manifest._read
    monkeypatch.setattr(manifest, "LARGE_BYTES", 1)
    monkeypatch.setattr(manifest, "_read", lambda path: read.append(path) or plain(path))
    fill(Output(tmp_path / "here/model"), a="1")
    assert (Output(tmp_path / "here/model").changed(), len(read)) == ([], 1)
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    os.utime(tmp_path / "there/model/a", (0, 0))
    (copy := Output(tmp_path / "there/model")).restamp()
    manifest._remembered.cache_clear()  # as in the next command
    assert (copy.changed(), len(read)) == ([], 2)
    (copy.path / "a").write_text("2")
    assert copy.changed() == [copy.path / "a"]
    assert str(tmp_path) not in copy.record.read_text()


@pytest.mark.parametrize("change", [{"draft": ".."}, {"files": {"../a": {}}}, {"files": 3}])
def test_a_damaged_record_is_named(tmp_path, change):
    (output := Output(tmp_path / "rows")).write_text("one")
    output.record.write_text(json.dumps(json.loads(output.record.read_text()) | change))
    with pytest.raises(UserError, match=r"\.rows\.forkwise, a record .* is damaged"):
        output.write_text("two")


def append_twice(output):
    with output.appending() as append:
        append("2")
        append("3")


@pytest.mark.parametrize(
    ("before", "write"),
    [
        (lambda out: None, lambda out: fill(out, a="2", b="2")),
        (lambda out: fill(out, a="1", b="1", c="1"), lambda out: fill(out, a="2", b="2")),
        (lambda out: out.write_text("1"), lambda out: out.write_text("2")),
        (lambda out: out.write_text("1"), append_twice),
    ],
    ids=["new folder", "folder", "file", "appending"],
)
def test_all_that_a_kill_leaves_is_still_forkwises_own(tmp_path, monkeypatch, before, write):
    """The folder is copied before and after each change to it, as a kill would leave it."""
    output, count, copying = Output(tmp_path / "live/out"), itertools.count(), []
    (tmp_path / "live").mkdir()
    before(output)

    def snapshot():
        if not copying:
            copying.append(True)
            shutil.copytree(tmp_path / "live", tmp_path / f"kill-{next(count)}")
            copying.clear()

    def watched(method):
        return lambda *a, **k: (snapshot(), method(*a, **k), snapshot())[1]

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "mkdir", "write_text", "write_bytes"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        write(output)
    assert next(count) > 10
    for killed in tmp_path.glob("kill-*"):
        assert len(set(contents(killed / "out").values())) <= 1  # never old files beside new
        (left := Output(killed / "out")).remove()
        assert not [*killed.glob("*.partial"), *contents(left.path)]
        assert not left.path.is_file()


@pytest.mark.parametrize("before", [None, "old"])
def test_a_kill_just_before_a_file_is_moved_into_place_is_no_edit(tmp_path, monkeypatch, before):
    output, move = Output(tmp_path / "summary.json"), Path.replace
    if before:
        output.write_text(before)

    def dying(path, target):
        if target == output.path:
            raise KeyboardInterrupt
        return move(path, target)

    monkeypatch.setattr(Path, "replace", dying)
    with pytest.raises(KeyboardInterrupt):
        output.write_text("new")
    monkeypatch.undo()
    assert (output.changed(), output.was_edited()) == ([output.path], False)
    output.write_text("new")
    output.path.write_text("mine")
    assert output.was_edited()
    output.path.unlink()
    assert output.was_edited()
