"""Which of the user's environment variables reach the ranks on other machines."""

import os
import re

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)  # a shell can export no other
_OF_THIS_LOGIN = re.compile(
    r"HOME|USER|LOGNAME|MAIL|HOST(NAME)?|(OLD)?PWD|DISPLAY|KRB5CCNAME|VLLM_HOST_IP"
    r"|SHELL(OPTS)?|SHLVL|BASH\w*|E?UID|PPID|OPTIND|_"
    r"|(SSH|DBUS|SLURM|XDG_SESSION|XDG_RUNTIME)_\w+|WANDB_SERVICE"
)
_SECRET = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|_PASS|CREDENTIALS)(_|$)", re.IGNORECASE)
_KEYS_OF_RANK_0 = ("HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")


def forwarded_variables(rank: int, teacher_key: str | None) -> dict[str, str]:
    """Return all variables but secrets, and those that describe this machine or login.

    Rank 0 alone talks to the teacher, the Hub and W&B, so it alone gets their keys.
    """
    keys = {*_KEYS_OF_RANK_0, teacher_key}

    def is_forwarded(name: str) -> bool:
        if name in keys:
            return rank == 0
        return not (_OF_THIS_LOGIN.fullmatch(name) or _SECRET.search(name))

    return {k: value for k, value in os.environ.items() if _NAME.fullmatch(k) and is_forwarded(k)}
