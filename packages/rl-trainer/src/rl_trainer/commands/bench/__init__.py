"""`rl bench`: times steps on a random model of real size, against the floor that this machine sets."""
