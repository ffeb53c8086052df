# The whole loop on the simulated news site, on a fast clock, watched by Prometheus and Grafana.
# docs/deployment.md shows how to use your own config.
name: rankd

x-rankd: &rankd
  build: { context: ., target: training }
  environment:
    RANKD_STORE: redis://redis:6379
    RANKD_CLOCK: ${RANKD_CLOCK-/data/site/clock.json}
  volumes:
    - data:/data
    - ${RANKD_SITE:-site}:/data/site
  depends_on:
    setup:
      condition: service_completed_successfully

services:
  setup:
    <<: *rankd
    entrypoint: [sh, -ec]
    command:
      - |
        [ -f site/rankd.toml ] || rankd demo --folder site --files-only
        rankd load --config site/rankd.toml
    depends_on:
      redis:
        condition: service_healthy

  service:
    <<: *rankd
    build: { context: ., target: serving }
    command: [serve, --host, 0.0.0.0, --workers, "2", --no-auth] # it is published on loopback alone
    stop_grace_period: 15s
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped

  trainer:
    <<: *rankd
    command: [retrain, --config, site/rankd.toml, --every, 1h]
    restart: unless-stopped

  readers:
    <<: *rankd
    command: [demo, --folder, site, --visit, "http://service:8000"]

  redis:
    image: redis:7.4-alpine
    # With "always", a write is on disk before it is acknowledged.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 60
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./docker/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./docker/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    volumes:
      - ./docker/grafana-datasource.yml:/etc/grafana/provisioning/datasources/rankd.yml:ro
      - ./docker/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/rankd.yml:ro
      - ./docker/dashboard.json:/etc/grafana/dashboards/rankd.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  data:
  site:
  redis:
  prometheus:
  grafana:
