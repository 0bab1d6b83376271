"""Moved to adflow.runtime.kafka.patches."""

from adflow.runtime.kafka.patches import TopicFacts, topic_facts

__all__ = ["TopicFacts", "topic_facts"]
