"""A left join of events with the rows of daily resource files."""
