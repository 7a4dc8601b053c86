"""The typed schema of settings, the packaged recipes and the DeepSpeed presets."""
