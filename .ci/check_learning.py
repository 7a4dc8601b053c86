"""Check that a quickstart run learned when and how wide to spawn, and learned it from the reward.

Usage: python .ci/check_learning.py RUN_DIR

The goals are those of examples/reproduce/quickstart.py. This trains nothing and writes nothing.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "reproduce"))

from experiment import report_goals
from quickstart import measure


def main(run: Path) -> int:
    passed = True
    for title, learning in zip(("as drawn", "without repeats"), measure(run), strict=True):
        print(f"\n{learning.problems} problems {title}")
        print("stage        accuracy   path   spawns: hard   easy  separates heavy")
        for name, b in learning.stages.items():
            print(
                f"{name:<12} {b.accuracy:8.1%} {b.critical_path:6.1f} {b.spawns_on_hard:14.1%}"
                f" {b.spawns_on_easy:6.1%} {b.separates_heavy:16.1%}"
            )
        passed &= report_goals(learning.goals())
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
