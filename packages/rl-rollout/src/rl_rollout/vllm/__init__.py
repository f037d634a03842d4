"""Replicas that are vLLM engines. Only `engine`, `extension` and `media` import vLLM, in a replica alone."""
