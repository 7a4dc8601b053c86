"""The tokens of a run's training data, computed once and kept in its cache."""

import json
import shutil
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from forkwise.data.left_out import LeftOut
from forkwise.data.parallel import parallel_map
from forkwise.data.problems import Problem
from forkwise.data.stored import StoredTraces, without, write_traces
from forkwise.data.tokenization import TraceTokenizer
from forkwise.launch.inputs.cache import CacheEntry, cache_key, code_digest, entry_names
from forkwise.launch.run_folder.folder import RunFolder

TRACES_FILE = "traces.arrow"
_PROMPTS_FILE = "left_out.json"


class RunTokens:
    """Tokenizes each stage's problems, unless the cache has them for this very tokenizer.

    Traces are measured before the run is accepted, when nothing may be written to its folder. They
    wait in a file with no name, which no refusal and no kill can leave behind.
    """

    def __init__(
        self,
        folder: RunFolder,
        tokenizer: Callable[[], TraceTokenizer],
        train: Mapping[str, Sequence[Problem]],
        digests: Mapping[str, str],
    ) -> None:
        self.tokenizer = tokenizer
        self._folder, self._train, self._digests = folder, train, digests
        self._unstored: dict[str, IO[bytes]] = {}  # by stage

    def traces(
        self, stage: str, budget: int | None, *, store: bool = False
    ) -> tuple[StoredTraces, LeftOut]:
        """Return the traces that fit the model and any `budget`, and the problems of the others.

        Only with `store`, which needs the run's lock, can other processes open the result.
        """
        path = self._traces_file(stage, store)
        rows = StoredTraces(path)
        reasons = {index: reason for index, reason in enumerate(rows.column("reason")) if reason}
        if budget:
            over = [index for index, size in enumerate(rows.column("length")) if size > budget]
            reasons |= dict.fromkeys(over, f"past threads.max_total_tokens={budget}")
        return StoredTraces(path, frozenset(reasons)), LeftOut.of(self._train[stage], reasons)

    def prompts(self, stage: str) -> tuple[Sequence[Problem], LeftOut]:
        """Return the problems that the model can be asked, and the others. It needs the lock."""
        problems, reasons = self._train[stage], self.prompt_faults(stage)
        return without(problems, reasons), LeftOut.of(problems, reasons)

    def prompt_faults(self, stage: str) -> dict[int, str]:
        """Give, by index, the reason why the model cannot be asked a problem. It needs the lock."""
        from forkwise.models.context import prompt_fault

        problems, entry, key = self._train[stage], self._entry(stage), self._key(stage, "prompts")

        def measure(target: Path) -> None:
            check = partial(
                prompt_fault, self.tokenizer().context_length, self.tokenizer().vocabulary
            )
            found = enumerate(parallel_map(check, problems, f"{stage} prompts"))
            reasons = {index: reason for index, reason in found if reason}
            LeftOut.of(problems, reasons).refuse_most_of(problems, f"stages.{stage}")
            (target / _PROMPTS_FILE).write_text(json.dumps([*reasons.items()]), encoding="utf-8")

        stored = entry.find(key) or entry.write(key, measure)
        return dict(json.loads((stored / _PROMPTS_FILE).read_bytes()))

    def store(self) -> None:
        """Move the traces that were tokenized before the run had its lock into the cache."""
        for stage in self._train:
            if stage in self._unstored:
                self._traces_file(stage, store=True)
        pending = self._train.keys() - self._folder.finished()
        for stage in {name.rpartition("-")[0] for name in entry_names(self._folder)} - {""}:
            if stage in pending:
                self._entry(stage).restamp()
            else:  # it has left the recipe, or a kill came just as it finished
                self.remove(stage)

    def remove(self, stage: str) -> None:
        """Remove a finished stage's tokens. The last stage keeps its samples, for more steps."""
        names = {name for name in entry_names(self._folder) if name.rpartition("-")[0] == stage}
        kept = {f"{stage}-samples"} if stage == [*self._train][-1] else set()
        for name in {f"{stage}-tokens", f"{stage}-samples", *names} - kept:
            CacheEntry(self._folder, name).remove()

    def discard(self, stage: str) -> None:
        """Forget the tokens that were measured of a stage that will not train."""
        if unstored := self._unstored.pop(stage, None):
            unstored.close()

    def _traces_file(self, stage: str, store: bool) -> Path:
        entry, key = self._entry(stage), self._key(stage, "traces")
        if stage not in self._unstored:
            if found := entry.find(key):
                return found / TRACES_FILE
            self._unstored[stage] = self._tokenize(stage)
        if not store:
            return Path(f"/dev/fd/{self._unstored[stage].fileno()}")
        with self._unstored.pop(stage) as unnamed:
            return entry.write(key, partial(_copy, unnamed)) / TRACES_FILE

    def _tokenize(self, stage: str) -> IO[bytes]:
        # On the run's own disk, since the system's folder for such files may be small.
        root = self._folder.root.absolute()
        file = TemporaryFile(dir=next(filter(Path.is_dir, (root, *root.parents))))  # noqa: SIM115
        weakref.finalize(self, file.close)
        write_traces(
            file, parallel_map(self.tokenizer().row, self._train[stage], f"{stage} tokens")
        )
        return file

    def _entry(self, stage: str) -> CacheEntry:
        return CacheEntry(self._folder, f"{stage}-tokens")

    def _key(self, stage: str, kind: str) -> str:
        return cache_key(kind, self._digests[stage], self._tokenizer_digest, code_digest())

    @cached_property
    def _tokenizer_digest(self) -> str:
        return self.tokenizer().digest()


def samples_entry(folder: RunFolder, stage: str) -> CacheEntry:
    return CacheEntry(folder, f"{stage}-samples")


def _copy(source: IO[bytes], folder: Path) -> None:
    source.seek(0)
    with (folder / TRACES_FILE).open("wb") as target:
        shutil.copyfileobj(source, target)
