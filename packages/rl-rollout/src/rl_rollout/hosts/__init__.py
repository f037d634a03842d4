"""Host processes, in which the user's tools, environments and agents run. Nothing here imports torch.

`pool` and `host` are the run's side. `worker` is a host's program, and uses `calls`, `children` and `alarms`.
"""
