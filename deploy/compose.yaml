# export PROJECT=PATH/TO/PROJECT POSTGRES_PASSWORD=...
# docker compose -f deploy/compose.yaml run --rm api keys create alice    # the API will not listen without a key
# docker compose -f deploy/compose.yaml up
name: counterfoil

x-counterfoil: &counterfoil
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    additional_contexts:
      project: ${PROJECT:?the folder that holds langgraph.json}
  environment:
    COUNTERFOIL_DB: postgresql://counterfoil@db/counterfoil
    PGPASSWORD: ${POSTGRES_PASSWORD:?}
  depends_on:
    db: {condition: service_healthy}
  stop_grace_period: 30s
  restart: unless-stopped

services:
  db:
    image: postgres:17
    environment:
      POSTGRES_USER: counterfoil
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [data:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, counterfoil]
      interval: 2s
      retries: 30
    restart: unless-stopped
  api:
    <<: *counterfoil
    command: [serve, --no-worker, --host, 0.0.0.0]
    ports: ["127.0.0.1:8123:8123"]
  worker:
    <<: *counterfoil
    command: [worker, --concurrency, "64"]
    deploy: {replicas: 2}

volumes:
  data:
