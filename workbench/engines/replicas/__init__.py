"""A replica set runs several engines as one, on this machine or on a Ray cluster."""
