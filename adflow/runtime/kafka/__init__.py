"""Kafka clients, readers and topics."""
