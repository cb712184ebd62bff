# bitsift on the CPU, with a Prometheus and a Grafana that watch it. All are published on loopback only.
#
#   docker compose --file docker/compose.yaml up --build
name: bitsift

services:
  bitsift:
    image: bitsift:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    environment:
      # The name by which Prometheus calls. With it, all other names but localhost are refused.
      BITSIFT_ALLOW_HOST: bitsift
      BITSIFT_MODEL: ${BITSIFT_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      BITSIFT_QUANTIZE: ${BITSIFT_QUANTIZE-int8}
      HF_TOKEN:
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8000:8000
    volumes:
      - models:/var/cache/bitsift
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # Longer than --grace-seconds.
    stop_grace_period: 30s

  prometheus:
    image: docker.io/prom/prometheus:v2.53.4
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:11.6.0
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/bitsift.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/dashboards/bitsift.json:ro
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/bitsift.yaml:ro
    restart: unless-stopped

volumes:
  models:
  metrics:
