name: mocodad

services:
  mocodad:
    build: .
    environment:
      MOCODAD_REDIS_URL: redis://redis:6379/0
      MOCODAD_PUBLIC_URL: ${MOCODAD_PUBLIC_URL:-http://127.0.0.1:${MOCODAD_PUBLISH_PORT:-8000}}
      MOCODAD_TIMEZONE: ${MOCODAD_TIMEZONE:-}
      MOCODAD_REMIND_EVERY: ${MOCODAD_REMIND_EVERY:-}
      MOCODAD_NOTIFY_URLS: ${MOCODAD_NOTIFY_URLS:-}
      MOCODAD_NOTIFY_ON: ${MOCODAD_NOTIFY_ON:-}
      MOCODAD_ESCALATE_URLS: ${MOCODAD_ESCALATE_URLS:-}
      MOCODAD_ESCALATE_AFTER: ${MOCODAD_ESCALATE_AFTER:-}
      MOCODAD_HEARTBEAT_URL: ${MOCODAD_HEARTBEAT_URL:-}
      MOCODAD_WEBHOOK_URLS: ${MOCODAD_WEBHOOK_URLS:-}
      MOCODAD_WEBHOOK_SECRET: ${MOCODAD_WEBHOOK_SECRET:-}
      MOCODAD_MQTT_URL: ${MOCODAD_MQTT_URL:-}
      MOCODAD_RECORD: ${MOCODAD_RECORD:-}
    ports:
      - "${MOCODAD_PUBLISH_ON:-127.0.0.1}:${MOCODAD_PUBLISH_PORT:-8000}:8000"
    volumes:
      - data:/data
    depends_on:
      redis:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 20s

  redis:
    image: redis:7.4-alpine
    # It is not published, so only this stack's containers reach it.
    command: ["redis-server", "--appendonly", "yes", "--save", "", "--protected-mode", "no"]
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    # It has no login and shows cameras' names, so it stays on loopback.
    ports:
      - "127.0.0.1:${MOCODAD_PROMETHEUS_PORT:-9090}:9090"
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - data:/mocodad:ro
      - prometheus:/prometheus
    depends_on:
      mocodad:
        condition: service_healthy
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    # Anyone who can reach it may look, and nobody may change it, so it stays on loopback too.
    ports:
      - "127.0.0.1:${MOCODAD_GRAFANA_PORT:-3000}:3000"
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/mocodad.json
    volumes:
      - ./deploy/grafana:/etc/grafana/provisioning:ro
    depends_on:
      - prometheus
    restart: unless-stopped

  # docker compose run --rm train [--fps 15 ...], and then a reload: see docs/operations.md
  train:
    build: .
    profiles: [train]
    entrypoint: ["mocodad", "train", "/footage", "--output", "/data/model.safetensors"]
    healthcheck:
      disable: true
    volumes:
      - "${MOCODAD_FOOTAGE:-./data}:/footage:ro"
      - data:/data

  # docker compose --profile cameras up
  cameras:
    build:
      context: .
      args:
        EXTRAS: video
        PACKAGES: libgl1 libglib2.0-0
    profiles: [cameras]
    entrypoint: ["sh", "-c", 'MOCODAD_TOKEN=$$(cat /mocodad/token) exec mocodad watch "$$@"', "watch"]
    command: ["/cameras.toml", "--url", "http://mocodad:8000"]
    environment:
      XDG_CACHE_HOME: /data
    healthcheck:
      disable: true
    volumes:
      - type: bind
        source: ${MOCODAD_CAMERAS:-./cameras.toml}
        target: /cameras.toml
        read_only: true
        bind: {create_host_path: false}
      - data:/mocodad:ro
      - weights:/data
    depends_on:
      mocodad:
        condition: service_healthy
    restart: unless-stopped

volumes:
  weights:
  data:
  redis:
  prometheus:
