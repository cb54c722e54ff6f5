# Scrapes three nodes. Each target is the `http` address of a [[node]] in cluster.toml.
scrape_configs:
  - job_name: toklat
    scrape_interval: 15s
    static_configs:
      - targets: ["10.0.0.1:7501", "10.0.0.2:7501", "10.0.0.3:7501"]
