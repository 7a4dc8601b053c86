"""Which of the user's environment variables reach the ranks on other machines."""

import os
import re

# The settings of the libraries that a rank runs. Any other variable may hold a secret.
_SETTING = re.compile(
    r"PATH|LANG|TZ|VIRTUAL_ENV|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
    r"|(PYTHON|PYTORCH|TORCH|CUDA|LD_|LC_|NCCL_|GLOO_|UCX_|FI_|OMP_|MKL_|MALLOC_|TRITON_|DS_|VLLM_"
    r"|HF_|TRANSFORMERS_|TOKENIZERS_|WANDB_|FORKWISE_)\w*",
    re.ASCII,  # a shell can export no other name
)
_OF_THIS_MACHINE = ("VLLM_HOST_IP", "WANDB_SERVICE")
_SECRET = re.compile(r"KEY|TOKEN(?!IZER)|SECRET|PASS|CREDENTIAL", re.IGNORECASE)
_KEYS_OF_RANK_0 = ("HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")


def forwarded_variables(rank: int, teacher_key: str | None) -> dict[str, str]:
    """Return the variables that set up Python and the libraries, without any secret among them.

    Rank 0 alone talks to the teacher, the Hub and W&B, so it alone gets their keys.
    """
    keys = {*_KEYS_OF_RANK_0, teacher_key}

    def is_forwarded(name: str) -> bool:
        if name in keys and name.isidentifier():
            return rank == 0
        private = name in _OF_THIS_MACHINE or _SECRET.search(name)
        return bool(_SETTING.fullmatch(name)) and not private

    return {name: value for name, value in os.environ.items() if is_forwarded(name)}
