# Scrapes every worker of docker/compose.yaml, however many there are. See docs/guide/monitoring.md.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard find a worker's `up` and process metrics by this name.
  - job_name: adflow
    authorization:
      # A file beside this one that holds the output of `adflow token create prometheus --role metrics`.
      credentials_file: token
    dns_sd_configs:
      - { names: [worker], type: A, port: 6066 }
