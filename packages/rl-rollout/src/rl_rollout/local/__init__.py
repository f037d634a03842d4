"""The `local` backend: our own sampler, on a transformers model in this process."""
