"""`rl check`: a run's engines, layout and sampler against plain transformers."""
