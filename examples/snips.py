"""Turn SNIPS (Coucke et al., 2018) into rows for the `calls` task, by joining its requests.

    python examples/snips.py DATA runs/calls-data

DATA holds `train/` with `seq.in`, `seq.out` and `label`, or a folder `snips/` that does. This
writes train.jsonl, validation.jsonl and held-out.jsonl, which share no request. With `test/` beside
`train/`, it also writes wide.jsonl, whose rows join 4 to 6 test requests.
"""

import json
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

TRAIN_WIDTHS = {1: 18, 2: 34, 3: 24, 4: 10, 5: 8, 6: 6}  # how often a row has so many requests
WIDE_WIDTHS = {4: 1, 5: 1, 6: 1}
ROWS = {"train": 4500, "validation": 100, "held-out": 300, "wide": 300}
SPARED = 600  # requests, of which a quarter are for validation, and the rest are held out
REPEATS_SHARE = 0.25  # of the rows, in which an intent may come twice
CONNECTIVES = (" and ", " and then ", " and also ", " , ")  # SNIPS puts spaces round each word
_FILES = ("seq.in", "seq.out", "label")


class Request(NamedTuple):
    text: str
    intent: str
    slots: dict[str, str | list[str]]  # a slot that comes twice is a list


def read_requests(folder: Path) -> list[Request]:
    """Read a split's requests, each text once."""
    columns = [(folder / name).read_text(encoding="utf-8").splitlines() for name in _FILES]
    requests = {}
    for text, tags, intent in zip(*columns, strict=True):
        words = text.split()
        requests[*words] = Request(" ".join(words), intent.strip(), _slots(words, tags.split()))
    return [request for request in requests.values() if request.text]


def _slots(words: Sequence[str], tags: Sequence[str]) -> dict[str, str | list[str]]:
    found = defaultdict[str, list[str]](list)
    for word, tag, before in zip(words, tags, ["O", *tags][:-1], strict=True):
        if tag.startswith("I-") and before[2:] == tag[2:]:
            found[tag[2:]][-1] += f" {word}"
        elif tag != "O":
            found[tag[2:]].append(word)
    return {slot: values if values[1:] else values[0] for slot, values in found.items()}


def joined_rows(
    requests: Sequence[Request], widths: Mapping[int, int], rng: Random
) -> Iterator[dict[str, Any]]:
    """Yield rows without end. No request comes a second time while many have yet to come."""
    deck: list[Request] = []
    intents = len({request.intent for request in requests})
    while True:
        (width,) = rng.choices([*widths], [*widths.values()])
        may_repeat = rng.random() < REPEATS_SHARE or width > intents
        row: list[Request] = []
        while len(row) < width:
            taken = set() if may_repeat else {request.intent for request in row}
            at = next((at for at, request in enumerate(deck) if request.intent not in taken), None)
            if at is None:
                deck += rng.sample(requests, len(requests))
            else:
                row.append(deck.pop(at))
        yield _row(row, rng)


def _row(requests: Sequence[Request], rng: Random) -> dict[str, Any]:
    text = requests[0].text + "".join(rng.choice(CONNECTIVES) + r.text for r in requests[1:])
    calls = [
        {"type": "function", "function": {"name": r.intent, "arguments": json.dumps(r.slots)}}
        for r in requests
    ]
    reply = {"role": "assistant", "content": None, "tool_calls": calls}
    return {"messages": [{"role": "user", "content": text}, reply]}


def find_snips(data: Path) -> Path:
    """Find the folder that holds `train/`."""
    for folder in (data / "snips", data, data.resolve().parent):
        if all((folder / "train" / name).is_file() for name in _FILES):
            return folder
    sys.exit(f"{data} holds no train/ or snips/train/ with {', '.join(_FILES)}")


def convert(data: Path, out: Path) -> None:
    """Write the files of rows. One that is there already stays as it is."""
    snips = find_snips(data)
    requests = read_requests(snips / "train")
    Random("split").shuffle(requests)
    spared = min(SPARED, len(requests) // 5)
    files = {
        "train": requests[spared:],
        "validation": requests[: spared // 4],
        "held-out": requests[spared // 4 : spared],
    }
    if (snips / "test").is_dir():
        files["wide"] = read_requests(snips / "test")
    out.mkdir(parents=True, exist_ok=True)
    for name, own in files.items():
        widths = WIDE_WIDTHS if name == "wide" else TRAIN_WIDTHS
        rows = islice(joined_rows(own, widths, Random(name)), ROWS[name])
        content, path = "".join(f"{json.dumps(row)}\n" for row in rows), out / f"{name}.jsonl"
        if not path.exists():
            (partial := path.with_suffix(".partial")).write_text(content, encoding="utf-8")
            partial.rename(path)
        elif path.read_text(encoding="utf-8") != content:
            sys.exit(f"{path} was made from other data: move it away, with the runs that used it")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    convert(**vars(parser.parse_args()))
