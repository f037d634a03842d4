"""The task sets of verifiers as data, and the agent that plays them. It needs the extra `verifiers`."""
