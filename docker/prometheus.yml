global:
  scrape_interval: 15s

scrape_configs:
  - job_name: rankd
    static_configs:
      - targets: ["service:8000"]
