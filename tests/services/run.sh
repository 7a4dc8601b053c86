#!/usr/bin/env bash
# Run the tests that need real vLLM, Slurm, sshd and lm-eval. Any arguments go to pytest.
#
# Slurm and torch listen on every interface, so the tests get a network with loopback alone. They
# also get a PID namespace, whose processes all end when pytest or this script does.
set -euo pipefail
script=$(realpath "$0")
cd "$(dirname "$script")/../.."
export PYTHON=${PYTHON:-.venv/bin/python}
FORKWISE_VLLM=$(realpath -m "${FORKWISE_VLLM:-.venv/vllm}")
FORKWISE_LM_EVAL=$(realpath -m "${FORKWISE_LM_EVAL:-.venv/lm-eval}")
export FORKWISE_VLLM FORKWISE_LM_EVAL PATH=$PATH:/usr/sbin

tests/services/install_vllm.sh "$FORKWISE_VLLM"
tests/services/install_lm_eval.sh "$FORKWISE_LM_EVAL"
if [ "$(id -u)" != 0 ]; then
  exec sudo --preserve-env=PYTHON,FORKWISE_VLLM,FORKWISE_LM_EVAL PYTHONDONTWRITEBYTECODE=1 \
    "$script" "$@"
fi

missing=()
for package in slurm-wlm munge openssh-server iproute2; do
  [ "$(dpkg-query -Wf '${db:Status-Status}' $package 2>/dev/null)" = installed ] ||
    missing+=("$package")
done
if [ ${#missing[@]} != 0 ]; then
  apt-get update -qq
  # Debian's packages call these four to start their daemons, at once and at every boot.
  DEBIAN_FRONTEND=noninteractive unshare --mount bash -ec '
    for tool in invoke-rc.d update-rc.d deb-systemd-invoke deb-systemd-helper; do
      mount --bind /bin/true "$(command -v $tool)"
    done
    apt-get install -y -qq --no-install-recommends "$@" >/dev/null' - "${missing[@]}"
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
echo "127.0.0.1 localhost node1 $(uname -n)
127.0.0.2 node2" >"$scratch/hosts"

# The shell stays as process 1, to collect the processes that daemons orphan.
FORKWISE_SERVICES=isolated TMPDIR=$scratch OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo \
  setpriv --pdeathsig KILL unshare --net --pid --ipc --mount-proc --kill-child bash -ec '
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo
    mount --bind "$TMPDIR/hosts" /etc/hosts
    mount -t tmpfs -o mode=755 tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    "$PYTHON" -m pytest -p no:cacheprovider -m services tests/services "$@"
    exit' - "$@"
