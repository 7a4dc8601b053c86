"""The rule of ownership: forkwise removes or replaces only unchanged files that it wrote.

Every file or folder that a command may write twice is an `Output`. A link is never forkwise's own.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from forkwise.errors import UserError
from forkwise.storage.files import files_in, flush
from forkwise.storage.manifest import ITSELF, Entry, Manifest, digest, stamp_of


class NotOwned(UserError):
    """A command would have to replace something that is the user's."""


class Output:
    """A file or folder, with the record of what forkwise wrote there.

    The record lies outside it, so that a model's folder holds only the model. By default it is the
    hidden file `.NAME.forkwise` beside it. Files are named relative to the folder.
    """

    def __init__(self, path: Path, record: Path | None = None) -> None:
        self.path = path
        self.record = record or path.with_name(f".{path.name}.forkwise")

    def written(self) -> dict[str, str]:
        """The SHA-256 of each file as forkwise last wrote it, whatever has become of it since."""
        return {name: entry.sha256 for name, entry in Manifest.load(self.record).files.items()}

    def changed(self) -> list[Path]:
        """The files that forkwise wrote and that are now missing or different."""
        files = Manifest.load(self.record).files
        return [self.path / name for name, e in files.items() if not e.matches(self.path / name)]

    def was_edited(self) -> bool:
        """Whether someone has changed or deleted the file. A kill during a write is no edit."""
        manifest = Manifest.load(self.record)
        if not (entry := manifest.files.get(ITSELF)):
            return False
        has_existed = entry.stamp or manifest.previous or os.path.lexists(self.path)
        return bool(has_existed) and not self._owned_entry(manifest, ITSELF)

    def owns(self, name: str = ITSELF) -> bool:
        """Whether the named file exists, exactly as forkwise wrote it."""
        return self._owned_entry(Manifest.load(self.record), name) is not None

    def holds(self, name: str, sha256: str) -> bool:
        """Whether the named file has this SHA-256, whoever wrote it."""
        entry = Manifest.load(self.record).files.get(name)
        expected = entry if entry and entry.sha256 == sha256 else Entry(sha256)
        return expected.matches(self.path / name)

    def check(self, names: Iterable[str] = (ITSELF,)) -> None:
        """Raise `NotOwned` now, before any work, if one of these files could not be written."""
        manifest = Manifest.load(self.record)
        for name in names:
            path = self.path / name
            for folder in path.parents:
                is_link = folder.is_symlink() and folder.is_relative_to(self.path)
                if is_link or (os.path.lexists(folder) and not folder.is_dir()):
                    raise _in_the_way(folder, "is not a folder that forkwise made")
            if os.path.lexists(path) and not self._owned_entry(manifest, name):
                edited = name in manifest.files
                why = "has changed since forkwise wrote it" if edited else "is not forkwise's own"
                raise _in_the_way(path, why)

    def write_text(self, text: str) -> None:
        """Write the file atomically. One that has this text already is not touched."""
        data = text.encode()
        if self.holds(ITSELF, hashlib.sha256(data).hexdigest()):
            self.discard_draft()  # a kill may have come just after the file was moved into place
        else:
            with self.file() as staged:
                staged.write_bytes(data)

    def amend(self, text: str) -> None:
        """Replace the file even if it was edited. The text must derive from its current content."""
        self.adopt()
        self.write_text(text)

    @contextmanager
    def file(self) -> Iterator[Path]:
        """Yield a path to write to, which becomes the file if the block succeeds."""
        with self._scratch_folder() as scratch:
            yield (staged := scratch / self.path.name)
            self._commit(staged, {ITSELF: digest(staged)})

    @contextmanager
    def folder(
        self, digests: Mapping[str, str] | None = None, keep: Collection[str] = ()
    ) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, its files replace the earlier ones.

        The user's files stay, and so do those named in `keep`. Files whose `digests` are known by
        the end of the block are not read again.
        """
        with self._scratch_folder() as staged:
            yield staged
            found = {n: (digests or {}).get(n) or digest(staged / n) for n in files_in(staged)}
            self._commit(staged, {n: sha for n, sha in found.items() if n not in keep})

    @contextmanager
    def appending(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that appends text to the file, so that it survives a kill."""
        self.check()
        if not self.path.exists():
            self.write_text("")
        running = hashlib.sha256(self.path.read_bytes())

        def append(text: str) -> None:
            nonlocal running
            (longer := running.copy()).update(data := text.encode())
            before, after = ({ITSELF: Entry(each.hexdigest())} for each in (running, longer))
            Manifest(after, before).save(self.record)
            size = self.path.stat().st_size
            try:
                with self.path.open("ab") as file:
                    file.write(data)
            except OSError:  # a full disk may have taken half a line
                os.truncate(self.path, size)
                raise
            flush(self.path)
            running = longer

        yield append

    def remove(self) -> None:
        """Remove the unchanged files that forkwise wrote, and the folders that this empties."""
        manifest = self._remove_scratch()
        self._unlink(self._owned(manifest))
        if manifest.files and not self.path.is_symlink():
            with suppress(OSError):  # it was a file, or the user has files in it
                self.path.rmdir()
        self.record.unlink(missing_ok=True)

    def adopt(self, names: Iterable[str] = (ITSELF,)) -> None:
        """Record files as they are. The caller has shown that replacing them loses nothing."""
        manifest = Manifest.load(self.record)
        found = {
            name: Entry(digest(self.path / name), stamp)
            for name in names
            if (stamp := stamp_of(self.path / name))
        }
        replace(manifest, files=manifest.files | found).save(self.record)

    def restamp(self) -> None:
        """Note the new times of a copied output, so that its large files are not read again."""
        manifest = Manifest.load(self.record)
        files = {
            name: self._stamped(name, entry.sha256) if entry.matches(self.path / name) else entry
            for name, entry in manifest.files.items()
        }
        if files != manifest.files:
            replace(manifest, files=files).save(self.record)

    @contextmanager
    def relinking(self) -> Iterator[None]:
        """Let a block add or remove hard links to these files, without having them read again.

        A link changes a file's ctime, which is otherwise the sign of an edit.
        """
        manifest = Manifest.load(self.record)
        intact = [
            n for n, entry in manifest.files.items() if entry.stamp == stamp_of(self.path / n)
        ]
        yield
        files = dict(manifest.files)
        for name in intact:
            if (now := self._stamped(name, files[name].sha256)).stamp[:2] == files[name].stamp[:2]:
                files[name] = now
        if files != manifest.files:
            replace(manifest, files=files).save(self.record)

    def discard_draft(self) -> None:
        """Remove whatever a killed process left half written."""
        self._remove_scratch()

    @contextmanager
    def _scratch_folder(self) -> Iterator[Path]:
        """Yield a scratch folder, recorded before it is made so that no kill can orphan it."""
        staged = self.path.with_name(f".{self.path.name[:64]}.{secrets.token_hex(8)}.partial")
        replace(self._remove_scratch(), draft=staged.name).save(self.record)
        try:
            staged.mkdir(parents=True)
            yield staged
        finally:
            self._remove_scratch()

    def _remove_scratch(self) -> Manifest:
        """Remove the scratch folder, and return the record without it."""
        manifest = Manifest.load(self.record)
        if manifest.draft:
            shutil.rmtree(self.path.with_name(manifest.draft), ignore_errors=True)
            manifest = replace(manifest, draft=None)
            if manifest.files or manifest.previous:
                manifest.save(self.record)
            else:
                self.record.unlink()
        return manifest

    def _commit(self, staged: Path, new: Mapping[str, str]) -> None:
        manifest = Manifest.load(self.record)
        owned = self._owned(manifest)
        same = {
            name
            for name, sha256 in new.items()
            if (owned[name].sha256 == sha256 if name in owned else self.holds(name, sha256))
        }
        self.check(name for name in new if name not in same)
        # The user's own copy of a file does not become forkwise's by being equal to it.
        new = {name: sha256 for name, sha256 in new.items() if name in owned or name not in same}
        moved = [name for name in new if name not in same]
        flush(*(staged / name for name in moved))
        planned = {name: Entry(sha256) for name, sha256 in new.items()}
        Manifest(planned, owned, manifest.draft).save(self.record)
        if ITSELF in moved or not os.path.lexists(self.path):
            flush(staged)
            staged.replace(self.path)
        else:
            # The old files go first, so that no kill leaves a mixture that loads as a model.
            self._unlink(name for name in owned if name not in same)
            for name in moved:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).replace(self.path / name)
            flush(self.path)
        flush(self.path.parent)
        files = {name: self._stamped(name, sha256) for name, sha256 in new.items()}
        Manifest(files, draft=manifest.draft).save(self.record)

    def _stamped(self, name: str, sha256: str) -> Entry:
        return Entry(sha256, stamp_of(self.path / name) or ())

    def _owned(self, manifest: Manifest) -> dict[str, Entry]:
        names = manifest.files | manifest.previous
        return {name: entry for name in names if (entry := self._owned_entry(manifest, name))}

    def _owned_entry(self, manifest: Manifest, name: str) -> Entry | None:
        path = self.path / name
        if any(up.is_symlink() for up in path.parents if up.is_relative_to(self.path)):
            return None
        versions = (manifest.previous.get(name), manifest.files.get(name))
        return next((entry for entry in versions if entry and entry.matches(path)), None)

    def _unlink(self, names: Iterable[str]) -> None:
        for name in list(names):
            (self.path / name).unlink()
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):  # it still holds files
                    (self.path / folder).rmdir()


def _in_the_way(path: Path, why: str) -> NotOwned:
    return NotOwned(f"{path} {why}, and would be replaced. Move it away, or delete it.")
