# Put ADFLOW_API_TOKEN, MYSQL_PASSWORD and your settings in .env, at the top of the checkout. Then, from there:
# docker compose --env-file .env -f docker/compose.yaml up --build --scale worker=2
name: adflow

services:
  worker:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    # The workers' settings. Those under `environment` win over the file's.
    env_file:
      - { path: ../.env, required: false }
    environment:
      ADFLOW_KAFKA: kafka:19092
      ADFLOW_KAFKA_SECURITY: PLAINTEXT
      ADFLOW_REPLICATION: "1"
      ADFLOW_RESOURCE_DIR: /files/resources
      ADFLOW_REDIS_URL: redis://redis:6379/0
      ADFLOW_MYSQL_URL: mysql://adflow:${MYSQL_PASSWORD:?set it to letters and digits}@mysql:3306/adflow
      ADFLOW_API_TOKEN: ${ADFLOW_API_TOKEN:?set it to a long random text}
    # Each worker takes one port of the range. WEB_PORTS=0 lets Docker choose free ports instead.
    ports: ["127.0.0.1:${WEB_PORTS:-6066-6069}:6066"]
    # For the files that settings name. Each worker also gets a data volume of its own.
    volumes: ["./files:/files:ro"]
    depends_on:
      kafka: { condition: service_healthy }
      redis: { condition: service_healthy }
      mysql: { condition: service_healthy }

  kafka:
    image: apache/kafka:4.2.1
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # A lone broker has nobody to hand its partitions to.
      KAFKA_CONTROLLED_SHUTDOWN_ENABLE: "false"
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-broker-api-versions.sh", "--bootstrap-server", "kafka:19092"]
      interval: 15s
      start_period: 60s

  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: ["redis-server", "--appendonly", "yes"]
    ports: ["127.0.0.1:16379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 5s

  mysql:
    image: mysql:8.4
    restart: unless-stopped
    environment:
      MYSQL_DATABASE: adflow
      MYSQL_USER: adflow
      MYSQL_PASSWORD: ${MYSQL_PASSWORD}
      MYSQL_RANDOM_ROOT_PASSWORD: "yes"
    ports: ["127.0.0.1:13306:3306"]
    volumes: ["mysql:/var/lib/mysql"]
    healthcheck:
      # Over TCP, which the image keeps closed while it sets up the database.
      test: ["CMD", "mysqladmin", "ping", "--host", "127.0.0.1"]
      interval: 5s
      start_period: 120s

volumes:
  kafka:
  redis:
  mysql:
