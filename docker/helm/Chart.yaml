apiVersion: v2
name: adflow
description: adflow's workers. Kafka, Redis and MySQL are not part of it.
version: 0.3.0
