apiVersion: 1
providers:
  - name: rankd
    type: file
    options:
      path: /etc/grafana/dashboards
