"""From bytes and files to checked rows: separators, field mapping, ids and times."""
