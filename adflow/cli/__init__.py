"""The `adflow` command."""
