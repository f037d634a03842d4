"""The sections of a config: each setting with its type, default and meaning."""
