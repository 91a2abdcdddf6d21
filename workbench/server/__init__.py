"""This package is the HTTP endpoint. It translates protocols, and leaves all model work to the engines."""
