# /etc/prometheus/read-token holds the server's ENGINEWATCH_READ_TOKEN.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: enginewatch
    http_sd_configs:
      - url: http://127.0.0.1:9470/api/v1/targets
        authorization: {type: Bearer, credentials_file: /etc/prometheus/read-token}

  - job_name: enginewatch-server
    static_configs:
      - targets: ["127.0.0.1:9470"]
    authorization: {type: Bearer, credentials_file: /etc/prometheus/read-token}
