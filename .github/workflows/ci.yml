name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - name: Keep the servers and the compiled dependencies
        uses: actions/cache@v5
        with:
          path: |
            ~/.cache/optail
            ~/.cargo/registry
          key: ci-${{ hashFiles('Cargo.lock', '.ci/run', 'xtask/src/servers/install.rs', 'xtask/src/connectors/*.rs') }}
          restore-keys: ci-
      - run: .ci/run --full

  # It needs a Docker engine, which .ci/run does not ask for.
  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      COMPOSE_FILE: docker/compose.yaml
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: docker compose up --build --detach
      - name: An insert reaches Kafka
        shell: bash
        run: |
          docker compose exec -T mongo1 mongosh --quiet shop --eval 'db.orders.insertOne({item: "kettle"})'
          docker compose exec -T kafka /opt/kafka/bin/kafka-console-consumer.sh --bootstrap-server kafka:19092 \
            --topic optail.shop.orders --from-beginning --isolation-level read_committed \
            --max-messages 1 --timeout-ms 120000 | grep kettle
      - if: failure()
        run: docker compose logs --tail 100
