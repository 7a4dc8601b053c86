"""Training one stage on TRL: `sft.py` and `grpo.py` hold the two algorithms."""
