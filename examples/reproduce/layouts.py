"""Which figures of each results file the docs show, and under which labels."""

from dataclasses import dataclass

Field = tuple[str, str, str]  # a label, the figure's key, and its format


@dataclass(frozen=True)
class Table:
    """One table of a results file. Each model or run in it is a column, or with `by_row` a row."""

    name: str
    corner: str
    fields: list[Field]
    by_row: bool = False


@dataclass(frozen=True)
class Block:
    """What stands between two marker lines. It shows the results of `<script>.py`."""

    script: str
    tables: list[Table]
    arguments: str = ""  # those that the script cannot run without
    shows_goals: bool = True


def _with_intervals(*fields: Field) -> list[Field]:
    return [each for f in fields for each in (f, ("Its interval", f"{f[1]}/interval", f[2]))]


_PROBLEMS = ("Problems", "problems", "d")
_ACCURACY = ("Accuracy", "accuracy", ".1%")
_PATH = ("Critical path", "critical_path", ".1f")
_TOKENS = ("Total tokens", "total_tokens", ".1f")
_OUTCOMES = [
    _PROBLEMS,
    ("Correct", "correct", ".1%"),
    ("Complete", "complete", ".1%"),
    ("Forked", "forked", ".1%"),
    ("Truncated", "truncated", ".1%"),
    _PATH,
    _TOKENS,
]
_TRACES = [("SFT traces", "traces", ",d"), ("SFT traces with a fork", "forked_traces", ",d")]
_TRAINING = [
    ("Largest `logprob_gap` in GRPO", "logprob_gap", ".0e"),
    ("Minutes of training and merging", "minutes", ".1f"),
]
_UNDER_CAP = [
    ("Cap on the critical path", "cap", "d"),
    ("Accuracy under the cap", "capped_accuracy", ".1%"),
]
_CONTEXT = [_PROBLEMS, _ACCURACY, ("Ran out of context", "context_full", ".1%")]

_HEADLINE = [
    _ACCURACY,
    _PATH,
    ("Spawns on hard problems", "spawns_on_hard", ".1%"),
    ("Spawns on easy problems", "spawns_on_easy", ".1%"),
]
_SEEDS = [
    ("Test problems", "problems", "d"),
    ("Distinct test problems", "distinct_problems", "d"),
    ("Accuracy of the base", "base/accuracy", ".1%"),
    ("Accuracy after SFT", "sft-merged/accuracy", ".1%"),
    ("Accuracy after GRPO", "grpo-merged/accuracy", ".1%"),
    ("Critical path of the base", "base/critical_path", ".1f"),
    ("Critical path after SFT", "sft-merged/critical_path", ".1f"),
    ("Critical path after GRPO", "grpo-merged/critical_path", ".1f"),
    ("Critical path of the best plans", "oracle/critical_path", ".1f"),
    ("Total tokens of the base", "base/total_tokens", ".1f"),
    ("Total tokens after GRPO", "grpo-merged/total_tokens", ".1f"),
    ("Spawns on hard problems after SFT", "sft-merged/spawns_on_hard", ".1%"),
    ("Spawns on easy problems after SFT", "sft-merged/spawns_on_easy", ".1%"),
    ("Spawns on hard problems after GRPO", "grpo-merged/spawns_on_hard", ".1%"),
    ("Spawns on easy problems after GRPO", "grpo-merged/spawns_on_easy", ".1%"),
    (
        "Hard problems with the heavy terms in separate threads",
        "grpo-merged/separates_heavy",
        ".1%",
    ),
    *_TRAINING,
    ("Meets every goal", "meets_goals", ""),
]
_RACES = [_PROBLEMS, _ACCURACY, ("Answers with a race", "races", ".1%"), _PATH, _TOKENS]
_NESTING = [_PROBLEMS, _ACCURACY, ("Correct with a nested fork", "right_and_nested", ".1%")]
_POLICIES = [
    _PROBLEMS,
    _ACCURACY,
    ("Latency", "latency", ".1f"),
    ("Latency of the best plans", "best_latency", ".1f"),
    ("Latency of the sequential plans", "sequential_latency", ".1f"),
    ("Spawns", "spawns", ".1%"),
    ("Spawns where it pays", "spawns_where_it_pays", ".1%"),
    ("Spawns where it costs", "spawns_where_it_costs", ".1%"),
    ("Answers with a fork wider than two", "wider_than_two", ".1%"),
]
_WIDER_WHEN_FREE = ("The same, with no limit", "free/wider_than_two", ".1%")
_ORDINARY = [
    _PROBLEMS,
    ("Accuracy after SFT", "sft/accuracy", ".1%"),
    ("Accuracy after GRPO", "accuracy", ".1%"),
    ("The same, with `plan_weight=0`", "plain/accuracy", ".1%"),
    *_with_intervals(("What GRPO changed", "change", "+.1%")),
    ("Gain after SFT", "sft/gain", ".0%"),
    ("Gain after GRPO", "gain", ".0%"),
    ("The same, with `plan_weight=0`", "plain/gain", ".0%"),
]
_ROWS_RIGHT = [
    ("Whole row right", "accuracy", ".1%"),
    ("95% interval", "accuracy/interval", ".1%"),
    ("Seconds for a row", "test/seconds", ".2f"),
    ("Seconds for 4 to 6 requests", "wide/seconds", ".2f"),
]
_MIXSNIPS = [
    ("Rows", "problems", ",d"),
    *_ROWS_RIGHT,
    ("Rows with no request of the training split", "unseen/problems", ",d"),
    ("Whole row right, of those", "unseen/accuracy", ".1%"),
    _PATH,
    ("Spawns on single requests", "forked/single", ".1%"),
    ("Spawns on several", "forked/several", ".1%"),
    ("Whole row right, 4 to 6 requests", "wide/accuracy", ".1%"),
    ("Critical path, 4 to 6 requests", "wide/critical_path", ".1f"),
]
_ON_THE_CLOCK = _with_intervals(
    ("Difference in accuracy", "accuracy", "+.1%"),
    ("Times as fast", "test/speed_up", ".2f"),
    ("Times as fast, 4 to 6 requests", "wide/speed_up", ".2f"),
)
_STAGES = [
    ("Whole row right", "correct", ".1%"),
    ("Forked", "forked", ".1%"),
    _PATH,
    ("Perplexity of prose", "perplexity", ".2f"),
    ("Minutes", "minutes", ".0f"),
]
_SOLVED = [
    ("Million parameters", "parameters", ".3g"),
    ("Solved", "accuracy", ".1%"),
    ("95% interval", "accuracy/interval", ".1%"),
    _PATH,
]
_COUNTDOWN = [
    _PROBLEMS,
    *_SOLVED,
    _TOKENS,
    ("Longest context of a thread", "peak_context", ".1f"),
    ("Game of 24, all puzzles", "game", ".1%"),
    ("Its interval", "game/interval", ".1%"),
    ("Game of 24, ranks 901 to 1,000", "game/hard", ".0%"),
    _TRACES[0],
    _TRAINING[1],
]
_AGAINST_TWIN = _with_intervals(
    ("Difference in accuracy", "accuracy", "+.1%"),
    ("Critical path, times shorter", "speed_up", ".2f"),
    ("The same, on the problems that both solve", "solved", ".2f"),
)
_FITTED = ("Settings fitted to the traces", "fitted", "")
_STOCK = [("Prompts", "prompts", "d"), ("Replies that stop by themselves", "stopped", "d")]
_SMOLLM2 = [
    _PROBLEMS,
    ("Accuracy", "correct", ".1%"),
    ("Forked", "forked", ".1%"),
    _PATH,
    ("Perplexity of prose", "perplexity/prose", ".2f"),
    ("Perplexity of Python", "perplexity/python", ".3f"),
]
_AGAINST_NONE = _with_intervals(
    ("Won back on prose", "won_back/prose", ".0%"),
    ("Won back on Python", "won_back/python", ".0%"),
    ("Difference in accuracy", "accuracy", "+.1%"),
    ("Gain kept", "gain_kept", ".1%"),
)
_CURVES = [
    _ACCURACY,
    ("Won back on prose", "won_back/prose", ".0%"),
    ("Won back on Python", "won_back/python", ".0%"),
]
_CONTINUAL = [
    ("Mean accuracy", "accuracy", ".1%"),
    ("By seed", "by_seed", ".1%"),
    ("Share of the gap closed", "closed", ".0%"),
]
_MERGE_TIMES = [
    ("Seconds", "seconds", ".0f"),
    ("Peak memory in GiB", "peak_gib", ".1f"),
]
_BLOCKED = [
    ("Won back on prose", "won_back", ".0%"),
    ("Loss on held-out traces", "loss", ".4f"),
    ("Error of the update, in norm", "error", ".0%"),
]
_WIDE = [
    ("Tokens on each side", "tokens", ",d"),
    ("Seconds for the block", "seconds", ".0f"),
    ("Peak memory in GiB", "peak_gib", ".1f"),
    ("Planned GiB", "planned_gib", ".1f"),
]
_GROWTH = [
    ("GiB at 1,000 tokens", "short", ".2f"),
    ("GiB at 10,000 tokens", "long", ".2f"),
    ("Growth", "growth", ".2f"),
]
_PLANS = [
    ("Parameters", "parameters", ",d"),
    ("Tokens", "tokens", ",d"),
    ("Planned GiB", "planned_gib", ".2f"),
    ("Measured GiB", "measured_gib", ".2f"),
    ("Error", "error", "+.1%"),
]
_LARGE_DATA = [
    ("Traces", "traces", ",d"),
    ("Tokens in a trace", "tokens", ",.0f"),
    ("Cores", "cores", "d"),
    ("Seconds to the first step", "seconds", ",.0f"),
    ("Peak memory in GB", "peak_gb", ".2f"),
    ("Seconds to resume", "resume_seconds", ",.0f"),
    ("Peak memory of the resume in GB", "resume_peak_gb", ".2f"),
    ("Bytes of cache for each token", "cache_bytes", ".1f"),
]
_ROUNDING = [
    ("Changed weights that still differ", "changed", ".0%"),
    ("Share kept along the update", "kept", ".0%"),
    ("Error, as a multiple of the update", "error", ".1f"),
]
_ENTRIES = [
    ("Unit", "unit", ""),
    ("forkwise", "ours", ",.2f"),
    ("Spread", "ours_spread", ".0%"),
    ("Baseline", "baseline", ",.2f"),
    ("Spread", "baseline_spread", ".0%"),
    ("Ratio", "ratio", ".2f"),
]
_WIDTHS = [
    ("Tokens a second from transformers' `generate`", "generate", ".1f"),
    *((f"Tokens a second at a width of {n}", f"threads_{n}", ".1f") for n in (1, 2, 4, 8, 16)),
    ("Cost of a step of 8 threads, in steps of one thread", "step_cost_8", ".2f"),
]
_LIMITS = [
    ("Memory bandwidth in GB/s", "bandwidth_gb_s", ".1f"),
    ("Matmul rate in GFLOP/s", "matmul_gflops", ".0f"),
]
_DTYPES = "float32", "bfloat16"
_PEER_WIDTHS = [
    *(
        field
        for dtype in _DTYPES
        for field in (
            (f"forkwise, {dtype}", f"forkwise_{dtype}", ".1f"),
            (f"llama.cpp, {dtype}", f"llama_{dtype}", ".1f"),
            (f"**Ratio, {dtype}**", f"ratio_{dtype}", ".2f"),
            (f"forkwise's share of the limit, {dtype}", f"share_of_limit_{dtype}", ".0%"),
        )
    ),
    ("llama.cpp, Q8_0", "llama_q8_0", ".1f"),
]
_PEER_WHOLE = [
    *((f"Forked answer, times sooner, {d}", f"speed_up_answer_{d}", ".2f") for d in _DTYPES),
    ("Spread of forkwise's answers, float32", "ours_spread", ".0%"),
    ("Spread of llama.cpp's answers, float32", "baseline_spread", ".0%"),
    *((f"First token, times sooner, {d}", f"speed_up_prompt_{d}", ".2f") for d in _DTYPES),
    ("Four threads over llama.cpp's one stream, float32", "four_threads_over_one_stream", ".2f"),
    *_LIMITS,
]
_PEER_HEADLINE = [
    ("Seconds, forked in forkwise", "forkwise", ".2f"),
    ("Seconds, in sequence in llama.cpp", "llama", ".2f"),
    ("Times sooner", "speed_up", ".1f"),
]
_AGAINST = [("Seconds", "ours", ",.1f"), _ENTRIES[2], ("In the other checkout", "baseline", ",.1f")]
_WAYS = [("Tokens a second", "rate", ".0f"), ("Seconds before the first step", "wait", ".0f")]
_SCHEDULES = [
    ("Lowest accuracy", "accuracy", ".1%"),
    ("Longest path, over the best plans'", "excess_path", "+.1%"),
    ("Fewest spawns on hard problems", "spawns_on_hard", ".1%"),
    ("Meets every goal", "meets_goals", ""),
    ("With the margin", "chosen", ""),
]
_CALIBRATION = [
    ("`latency.workers`", "workers", "d"),
    ("`latency.spawn_cost`", "spawn_cost", "g"),
    ("`latency.prefill_cost`", "prefill_cost", "g"),
    ("Median error of the predicted time", "median_error", ".1%"),
]

BLOCKS = {
    "quickstart-headline": Block(
        "quickstart",
        [Table("headline", "Mean over the seeds", _HEADLINE, by_row=True)],
        shows_goals=False,
    ),
    "quickstart": Block("quickstart", [Table("seeds", "", _SEEDS)]),
    "quickstart-length": Block(
        "quickstart_length",
        [Table("schedules", "Steps of base, SFT and GRPO", _SCHEDULES, by_row=True)],
        shows_goals=False,
    ),
    "search": Block(
        "search",
        [
            Table("races", "All problems", [*_RACES, *_UNDER_CAP]),
            Table("nesting", "Deep problems", [*_NESTING, *_UNDER_CAP]),
        ],
    ),
    "widths": Block(
        "widths",
        [
            Table("policies", "The first seed", _POLICIES),
            Table("seeds", "Two workers and a spawn cost", [*_POLICIES[1:], _WIDER_WHEN_FREE]),
        ],
    ),
    "ordinary-accuracy": Block("ordinary_accuracy", [Table("seeds", "", _ORDINARY)]),
    "mixsnips-headline": Block(
        "mixsnips",
        [Table("headline", "MixSNIPS", _ROWS_RIGHT, by_row=True)],
        arguments="DATA",
        shows_goals=False,
    ),
    "mixsnips": Block(
        "mixsnips",
        [
            Table("models", "", _MIXSNIPS),
            Table("against", "Against the twin", _ON_THE_CLOCK),
            Table("stages", "Held-out rows, in threads", _STAGES, by_row=True),
            Table("twin_stages", "Held-out rows, the twin", _STAGES, by_row=True),
        ],
        arguments="DATA",
    ),
    "countdown-headline": Block(
        "countdown",
        [Table("headline", "Countdown", _SOLVED, by_row=True)],
        arguments="DATA",
        shows_goals=False,
    ),
    "countdown": Block(
        "countdown",
        [Table("models", "", _COUNTDOWN), Table("against", "Against the twin", _AGAINST_TWIN)],
        arguments="DATA",
    ),
    "overflow": Block(
        "overflow",
        [
            Table("overflowing", "Problems that overflow", _CONTEXT, by_row=True),
            Table("fitting", "Problems that fit", _CONTEXT, by_row=True),
        ],
    ),
    "imported": Block(
        "imported",
        [
            Table("math500", "MATH-500 sample", _OUTCOMES, by_row=True),
            Table("held_out", "Held-out SFT rows", _OUTCOMES, by_row=True),
            Table("training", "Training", [*_TRACES, _FITTED, *_TRAINING]),
            Table("stock_generation", "Under transformers' `generate`", _STOCK, by_row=True),
        ],
        arguments="DATA",
    ),
    "gsm8k": Block(
        "gsm8k",
        [
            Table("test", "GSM8K test sample", _OUTCOMES, by_row=True),
            Table("training", "Training", [*_TRACES, *_TRAINING]),
        ],
        arguments="TRAIN TEST",
    ),
    "smollm2": Block(
        "smollm2",
        [
            Table("ways", "", _SMOLLM2, by_row=True),
            Table("against_none", "Against no merge", _AGAINST_NONE),
        ],
    ),
    "smollm2-curves": Block(
        "smollm2", [Table("curves", "", _CURVES, by_row=True)], shows_goals=False
    ),
    "continual": Block("continual", [Table("ways", "", _CONTINUAL, by_row=True)]),
    "merge_cost": Block(
        "merge_cost",
        [
            Table("smollm2", "SmolLM2's SFT stage", [*_MERGE_TIMES, *_BLOCKED], by_row=True),
            Table("wide", "One block", _WIDE, by_row=True),
        ],
    ),
    "memory": Block(
        "memory",
        [
            Table("growth", "Stage", _GROWTH, by_row=True),
            Table("plans", "Model and stage", _PLANS, by_row=True),
        ],
    ),
    "large_data": Block("large_data", [Table("rows", "Rows in the file", _LARGE_DATA)]),
    "rounding": Block("rounding", [Table("updates", "Update", _ROUNDING, by_row=True)]),
    "peer-headline": Block(
        "peer", [Table("headline", "Weights", _PEER_HEADLINE, by_row=True)], shows_goals=False
    ),
    "peer": Block(
        "peer",
        [
            Table("usual", "SmolLM2-135M, by width", _PEER_WIDTHS),
            Table("larger", "Qwen2.5-0.5B, by width", _PEER_WIDTHS),
            Table("long", "SmolLM2-135M, long prompt, by width", _PEER_WIDTHS),
            Table("whole", "", _PEER_WHOLE),
        ],
    ),
    "compilers": Block("compilers", [Table("ways", "A step by", _WAYS, by_row=True)]),
    "against": Block(
        "against",
        [Table("entries", "Work", [*_AGAINST, *_ENTRIES[4:]], by_row=True)],
        arguments="CHECKOUT",
    ),
    "speed": Block(
        "speed",
        [
            Table("entries", "Entry", _ENTRIES, by_row=True),
            Table("widths", "Decoding one answer", _WIDTHS),
            Table("calibration", "Calibration", _CALIBRATION),
        ],
    ),
}
