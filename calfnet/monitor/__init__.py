"""Video in, behaviour over time out."""
