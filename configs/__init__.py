"""The typed schema, the packaged recipes and the ZeRO presets."""
