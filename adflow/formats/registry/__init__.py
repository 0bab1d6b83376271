"""Avro, Protobuf and JSON in Confluent's framing, read with the schemas of a registry."""

from adflow.formats.registry.decoder import RegistryDecoder

__all__ = ["RegistryDecoder"]
