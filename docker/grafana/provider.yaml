apiVersion: 1
providers:
  - name: bitsift
    options:
      path: /etc/grafana/dashboards
