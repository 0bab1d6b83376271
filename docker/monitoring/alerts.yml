# Prometheus alert rules. Each app is one scrape job, whose name starts with "adflow".
groups:
  - name: adflow
    rules:
      - alert: AdflowWorkerDown
        expr: up{job=~"adflow.*"} == 0 or absent(up{job=~"adflow.*"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No metrics from the worker {{ $labels.instance }}"
          description: "It has stopped, or the scrape has the wrong token. Read the end of its log."

      - alert: AdflowWorkerNotReady
        expr: adflow_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The worker {{ $labels.instance }} is not ready"
          description: "It is restoring, stuck or without Kafka. Its /readyz says which."

      - alert: AdflowPartitionsUnowned
        expr: sum by (job) (adflow_partitions) < max by (job) (adflow_app_partitions)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Some partitions of {{ $labels.job }} have no worker"
          description: "Their input waits, and the API answers 503. Or a worker is not being scraped."

      - alert: AdflowFallingBehind
        expr: adflow_input_delay_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The worker {{ $labels.instance }} is {{ $value | humanizeDuration }} behind its input"
          description: "If the lag keeps rising, add workers."

      - alert: AdflowJobPaused
        expr: max by (job, input) (adflow_paused) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.input }} job is paused"
          description: "Its topic is missing or forbidden. `adflow status` names it."

      - alert: AdflowManyRejects
        expr: >-
          sum by (job, input) (rate(adflow_records_rejected_total[10m]))
          / sum by (job, input) (rate(adflow_records_read_total[10m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the {{ $labels.input }} input is being rejected"
          description: "`adflow rejects` gives the reasons and examples."

      - alert: AdflowInputLost
        # Summed first: a loss is often found just after a start or a move, when its series is new.
        expr: >-
          sum by (job, input) (max by (job, input, partition) (last_over_time(adflow_records_lost_total[1h])))
          > sum by (job, input) (max by (job, input, partition) (last_over_time(adflow_records_lost_total[7d] offset 1h)))
        labels: { severity: critical }
        annotations:
          summary: "Kafka deleted {{ $labels.input }} records before they were read"
          description: "The counts lack them. `adflow status` gives the number; lengthen the topic's retention."

      - alert: AdflowOutputDelayed
        expr: adflow_sink_delay_seconds > 120
        for: 3m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.sink }} is {{ $value | humanizeDuration }} behind on {{ $labels.instance }}"
          description: "It catches up by itself once the server works. `adflow status` gives the cause."

      - alert: AdflowRestarting
        expr: increase(adflow_restarts_total[30m]) > 10 and adflow_ready == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The worker {{ $labels.instance }} keeps starting afresh"
          description: "Its log gives the cause each time that it changes."
