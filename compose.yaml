# POSTGRES_PASSWORD=... EVALR_API_KEY=... docker compose up --scale worker=2

x-evalr: &evalr
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    EVALR_DATABASE_URL: postgres://evalr@postgres/evalr
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for Postgres}
    EVALR_API_KEY: ${EVALR_API_KEY:-}
  # Keys of models and the like, which the API and the workers both need.
  env_file:
    - path: .env
      required: false
  depends_on:
    postgres:
      condition: service_healthy

services:
  api:
    <<: *evalr
    command: serve --host 0.0.0.0 --no-worker
    ports:
      - 127.0.0.1:8000:8000

  worker:
    <<: *evalr
    command: worker
    healthcheck:
      disable: true

  postgres:
    image: postgres:18
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: evalr
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for Postgres}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      test: pg_isready -h 127.0.0.1 -U evalr
      interval: 2s
      retries: 30

volumes:
  postgres:
