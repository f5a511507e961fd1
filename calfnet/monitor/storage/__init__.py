"""The folder of results and its database."""
