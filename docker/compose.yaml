# A replica set of three members, Kafka and optail, to try it out; see docs/install.md.
# Nothing here asks for a password, so ports are published on loopback only.
name: optail

x-member: &member
  image: mongo:8.0
  command: [mongod, --replSet=rs0, --bind_ip_all, --wiredTigerCacheSizeGB=0.25]
  healthcheck:
    test: [CMD, mongosh, --quiet, --eval, "db.hello()"]
    interval: 10s
    timeout: 10s
    retries: 12

services:
  mongo1:
    <<: *member
    # The members know each other by names that the host cannot resolve, so add ?directConnection=true there.
    ports: ["127.0.0.1:27017:27017"]
    volumes: ["mongo1:/data/db"]
  mongo2:
    <<: *member
    volumes: ["mongo2:/data/db"]
  mongo3:
    <<: *member
    volumes: ["mongo3:/data/db"]

  initiate:
    image: mongo:8.0
    entrypoint: [mongosh, --quiet, "mongodb://mongo1:27017/?directConnection=true", /initiate.js]
    volumes: ["./initiate.js:/initiate.js:ro"]
    depends_on:
      mongo1: { condition: service_healthy }
      mongo2: { condition: service_healthy }
      mongo3: { condition: service_healthy }

  kafka:
    # All of 4.3.x, and 4.4.0, can lose a transaction's commit marker; see docs/guarantees.md.
    image: apache/kafka:4.2.2
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,CONTAINERS://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,CONTAINERS://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,CONTAINERS:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: CONTAINERS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # The defaults need three brokers.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 20s
      retries: 12

  optail:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    # Not flags, so that `check` and `verify` under `docker compose exec` have them too.
    environment:
      - OPTAIL_URI=mongodb://mongo1:27017,mongo2:27017,mongo3:27017/?replicaSet=rs0
      - OPTAIL_FROM=snapshot
      - OPTAIL_KAFKA=kafka:19092
      - OPTAIL_DELIVERY=exactly-once
      - OPTAIL_HTTP=0.0.0.0:9464
    ports: ["127.0.0.1:9464:9464"]
    volumes: ["optail:/var/lib/optail"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Docker cannot tell exit codes apart, and 2 and 3 would come again for ever.
    restart: on-failure:5
    # optail waits up to 20 s for Kafka to confirm what is in flight.
    stop_grace_period: 30s
    depends_on:
      initiate: { condition: service_completed_successfully }
      kafka: { condition: service_healthy }

volumes:
  mongo1:
  mongo2:
  mongo3:
  kafka:
  optail:
