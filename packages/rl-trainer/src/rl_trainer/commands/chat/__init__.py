"""`rl chat`: talking to a model with the settings that it was trained with."""
