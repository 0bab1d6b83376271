"""What `adflow check` tries. No check changes any data, or disturbs a running worker."""
