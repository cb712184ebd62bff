global:
  scrape_interval: 5s

scrape_configs:
  - job_name: bitsift
    static_configs:
      - targets: ["bitsift:8000"]
    # If the server has keys, /metrics needs one:
    # authorization:
    #   credentials_file: /run/secrets/bitsift-key
