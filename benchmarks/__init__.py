"""Measures adflow and its peers. README.md here has the method."""
