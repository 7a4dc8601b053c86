"""Train SmolLM2 on GSM8K's worked solutions and then by GRPO, and test it on GSM8K.

TRAIN and TEST are JSONL files in GSM8K's layout; docs/results.md says where they come from.
The run is runs/gsm8k, and the figures go to results/gsm8k.json.
"""

import sys
from pathlib import Path

from experiment import (
    PLAIN_GRPO,
    Tables,
    argument_parser,
    outcomes,
    read_stages,
    train,
    training_figures,
    write_results,
)

SEED = 0


def measure(run: Path) -> Tables:
    stages = read_stages(run)
    return {
        "test": {
            "After SFT": outcomes(stages["sft-merged"].rollouts),
            "After GRPO": outcomes(stages["grpo-merged"].rollouts),
        },
        "training": {"This run": training_figures(stages)},
    }


def main(train_file: Path, test_file: Path) -> int:
    files = f"task.train={train_file}", f"task.test={test_file}"
    run = train("gsm8k", "gsm8k", "merge.method=sum", PLAIN_GRPO, *files)
    return write_results("gsm8k", [SEED], measure(run), {}, [train_file.name, test_file.name])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("train", metavar="TRAIN", type=Path)
    parser.add_argument("test", metavar="TEST", type=Path)
    arguments = parser.parse_args()
    sys.exit(main(arguments.train.absolute(), arguments.test.absolute()))
