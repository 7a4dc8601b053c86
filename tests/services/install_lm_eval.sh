#!/usr/bin/env bash
# Install lm-evaluation-harness into the virtual environment DIR, as a client for the tests.
# As a client of an API it needs no torch, and it shares no package with forkwise.
set -euo pipefail
dir=$(realpath -m "${1:?usage: install_lm_eval.sh DIR}")
wanted='lm-eval[api]==0.4.13'
[ "$(cat "$dir/.installed" 2>/dev/null)" = "$wanted" ] && exit

"${PYTHON:-python3}" -m venv "$dir"
"$dir/bin/pip" install --quiet --no-compile "$wanted"
echo "$wanted" >"$dir/.installed"
