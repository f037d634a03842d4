def score(completion, answer):
    """The color's name, and nothing else."""
    exact = completion.strip(" .\n").lower() == answer
    return {"score": float(exact), "exact": exact}
