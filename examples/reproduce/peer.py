"""Time decoding against llama.cpp with `forkwise bench peer`, after `make peer` has built it.

Run it on an idle machine. The figures go to results/peer.json.
"""

import json
import sys
from itertools import product

from experiment import Figures, Goals, argument_parser, forkwise, write_results

from forkwise.bench.peer import DTYPES, WIDTHS

SEED = 0  # the benchmark fixes its own seed
_CASES = {
    "usual": ("SmolLM2-135M", ()),
    "larger": ("Qwen2.5-0.5B", ("--model", "qwen2.5-0.5b")),
    "long": ("SmolLM2-135M, long prompt", ("--prompt-tokens", "2000")),
}


def by_width(details: Figures) -> dict[str, Figures]:
    """Arrange the details whose names end in a width, with a column for each width."""
    return {
        str(n): {k.removesuffix(f"_{n}"): v for k, v in details.items() if k.endswith(f"_{n}")}
        for n in WIDTHS
    }


def whole(entry: Figures) -> Figures:
    """Collect the figures that belong to no one width."""
    details = {k: v for k, v in entry["details"].items() if not k.rpartition("_")[2].isdigit()}
    return details | {key: entry[key] for key in ("ours_spread", "baseline_spread")}


def goals(details: Figures) -> Goals:
    ratios = {(d, n): details[f"ratio_{d}_{n}"] for d, n in product(DTYPES, WIDTHS)}
    return {
        "Every ratio is at least 1.": min(ratios.values()) >= 1,
        "At widths 8 and 16, every ratio is at least 1.5.": (
            min(ratio for (_, width), ratio in ratios.items() if width >= 8) >= 1.5
        ),
        "Four threads make 3 times the tokens a second of llama.cpp's single stream.": (
            details["four_threads_over_one_stream"] >= 3
        ),
        "One thread reaches 70% of the bandwidth limit, in float32.": (
            details["share_of_limit_float32_1"] >= 0.7
        ),
        "The forked answer arrives twice as soon as llama.cpp's sequence.": all(
            details[f"speed_up_answer_{dtype}"] >= 2 for dtype in DTYPES
        ),
    }


def main(repeats: int) -> int:
    arguments, entries = ["--repeats", str(repeats)], {}
    for name, (_, options) in _CASES.items():
        print(printed := forkwise("bench", "peer", "--json", *arguments, *options), flush=True)
        entries[name] = json.loads(printed)["peer"]
    tables = {name: by_width(entry["details"]) for name, entry in entries.items()}
    tables["whole"] = {_CASES[name][0]: whole(entry) for name, entry in entries.items()}
    keys = "forkwise", "llama", "speed_up"
    usual = entries["usual"]["details"]
    tables["headline"] = {d: {k: usual[f"{k}_answer_{d}"] for k in keys} for d in DTYPES}
    return write_results("peer", [SEED], tables, goals(usual), arguments)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    sys.exit(main(parser.parse_args().repeats))
