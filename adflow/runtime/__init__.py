"""Runs the jobs on Kafka. The only package that touches the internals of Faust and aiokafka."""
