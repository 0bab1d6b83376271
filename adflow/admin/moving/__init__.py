"""Backup, restore and repartition. Each fills a snapshot, and writes it to a file or to Kafka."""
