"""Replicas that are vLLM engines. Only `engine` and `extension` import vLLM, and only a replica imports them."""
