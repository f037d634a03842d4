"""The local sampler's decoders, which turn waiting rows into samples, and the runners under them."""
