"""`Session`, which gives a loop its models, samples and steps, and what starts one."""
