"""Check forkwise on one GPU, in under ten minutes and with no network.

It runs the parts of gpu_parts.py, each in a process of its own, and writes what became of them to
results/gpu-<card>.json. Their logs go to runs/gpu-check/. It needs forkwise's dependencies and
pytest, and forkwise itself need not be installed.
"""

import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# The parts of a wave run side by side, for at most this share of the time. Timings need the GPU
# to themselves, and so does vLLM, which measures its free memory.
WAVES = (
    (("tests", "run", "run_deepspeed", "memory"), 0.55),
    (("run_vllm",), 0.3),
    (("long_contexts",), 0.15),
    (("bench_decoding",), 0.3),
    (("bench_training",), 0.3),
)
SHARED_GIB = 40  # on a smaller card, `memory` leaves no room for the rest of its wave
PARTS = [name for names, _ in WAVES for name in names]
NEEDS = {"run_deepspeed": ["deepspeed"], "run_vllm": ["deepspeed", "vllm"]}
LIBRARIES = ("forkwise", "torch", "triton", "transformers", "trl", "deepspeed", "vllm")
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
OFFLINE |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}

Outcome = dict[str, Any]


def environment(scratch: Path, on_cpu: bool) -> dict[str, str]:
    """Point the parts at this checkout, with the version that its installation would give it."""
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (info := scratch / "site" / f"forkwise-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: forkwise\nVersion: {version}\n")
    paths = [str(ROOT / "src"), str(info.parent), os.environ.get("PYTHONPATH")]
    own = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "TMPDIR": str(scratch)}
    return os.environ | OFFLINE | own | ({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {})


def waves(gib: int) -> list[tuple[Sequence[str], float]]:
    (first, share), *later = WAVES
    return [*WAVES] if gib >= SHARED_GIB else [(first[:-1], share), (first[-1:], 0.3), *later]


def run_wave(
    names: Sequence[str], seconds: float, logs: Path, env: dict[str, str]
) -> dict[str, Outcome]:
    """Run parts side by side. One that is still running after `seconds` is killed."""
    start, outcomes, running = time.monotonic(), {}, {}
    reports = {name: Path(env["TMPDIR"], f"{name}.json") for name in names}
    try:
        for name in names:
            if missing := [module for module in NEEDS.get(name, ()) if not find_spec(module)]:
                outcomes[name] = {"outcome": "skipped", "reason": f"{missing[0]} is not installed"}
                continue
            command = [sys.executable, "-u", HERE / "gpu_parts.py", name, reports[name]]
            with (logs / f"{name}.log").open("w") as log:
                running[name] = subprocess.Popen(
                    command, stdout=log, stderr=log, cwd=ROOT, env=env, start_new_session=True
                )
        while len(outcomes) < len(names):
            time.sleep(0.1)
            for name, process in running.items():
                taken = time.monotonic() - start
                if name not in outcomes and (process.poll() is not None or taken > seconds):
                    outcome = outcome_of(process.returncode, reports[name], logs / f"{name}.log")
                    outcomes[name] = outcome | {"seconds": round(taken)}
    finally:
        for process in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return {name: outcomes[name] for name in names}


def outcome_of(code: int | None, report: Path, log: Path) -> Outcome:
    if code is None:
        return {"outcome": "failed", "reason": "it ran out of time; --minutes gives more"}
    if code:
        last = (log.read_text(errors="replace").strip().splitlines() or [""])[-1]
        # The file is public, so it gets the names of files and not this machine's folders.
        last = re.sub(r"~?/(?:[\w.@+-]+/)*(?=\w)", "", last)
        return {"outcome": "failed", "reason": f"exit status {code}: {last[:300]}"}
    figures, faults = json.loads(
        report.read_text(), parse_float=lambda text: float(f"{float(text):.6g}"), parse_constant=str
    )
    verdict = {"outcome": "failed", "reason": "; ".join(faults)} if faults else {}
    return {"outcome": "passed"} | verdict | {"figures": figures}


def describe(card: str, env: dict[str, str], on_cpu: bool) -> dict[str, Any]:
    hardware: dict[str, Any] = {"device": card, "threads": torch.get_num_threads()}
    if not on_cpu:
        gpu = torch.cuda.get_device_properties(0)
        hardware |= {"capability": f"{gpu.major}.{gpu.minor}", "gib": gpu.total_memory // 2**30}
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    path = [*env["PYTHONPATH"].split(os.pathsep), *sys.path]
    for name in LIBRARIES:
        versions[name] = next(
            (found.version for found in distributions(name=name, path=path)), None
        )
    return {"seeds": [0], "hardware": hardware, "versions": versions}


def main(parts: list[str], minutes: float, cpu: Path | None) -> int:
    if cpu is None and not torch.cuda.is_available():
        sys.exit(
            f"error: PyTorch {torch.__version__} finds no CUDA GPU. "
            "`--cpu FOLDER` tries the check itself at a tiny size, and says nothing of a GPU."
        )
    card = "CPU" if cpu else torch.cuda.get_device_name()
    logs = cpu or ROOT / "runs" / "gpu-check"
    logs.mkdir(parents=True, exist_ok=True)
    # Only a whole check on a GPU is a result.
    folder = logs if cpu or parts else ROOT / "results"
    path = folder / f"gpu-{'-'.join(re.findall('[a-z0-9]+', card.lower()))}.json"
    end, outcomes = time.monotonic() + 60 * minutes, {}
    with tempfile.TemporaryDirectory() as scratch:
        env = environment(Path(scratch), bool(cpu))
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", str(logs.resolve() / "inductor"))
        results = {"command": "python examples/reproduce/gpu_check.py"}
        results |= describe(card, env, bool(cpu))
        for names, share in waves(results["hardware"].get("gib", SHARED_GIB)):
            if chosen := [name for name in names if name in (parts or PARTS)]:
                print(f"running {', '.join(chosen)}", flush=True)
                seconds = min(60 * minutes * share, end - time.monotonic())
                outcomes |= run_wave(chosen, seconds, logs, env)
    path.write_text(json.dumps(results | {"parts": outcomes}, indent=2) + "\n")
    for name, outcome in outcomes.items():
        print(f"{outcome['outcome']:8} {name:15} {outcome.get('reason', '')}".rstrip())
    print(f"The figures are in {path}, and the logs in {logs}.")
    return int(any(outcome["outcome"] == "failed" for outcome in outcomes.values()))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--only", dest="parts", nargs="+", choices=PARTS, default=[])
    parser.add_argument("--minutes", type=float, default=9.5, help="the time for all parts")
    parser.add_argument(
        "--cpu", type=Path, metavar="FOLDER", help="run at a tiny size on the CPU, into FOLDER"
    )
    arguments = parser.parse_args()
    if not arguments.minutes > 0:
        parser.error("--minutes must be more than 0")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the parts are killed too
    sys.exit(main(**vars(arguments)))
