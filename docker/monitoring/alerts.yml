# Prometheus alert rules. Each app is one scrape job, whose name starts with "adflow".
groups:
  - name: adflow
    rules:
      # The last four alerts compare these series with their own past.
      - record: job:adflow_clicks:rate10m
        expr: >-
          sum by (job) (rate(adflow_records_read_total{input="clicks"}[10m]))
          - sum by (job) (rate(adflow_records_skipped_total{input="clicks"}[10m]))

      # It is absent under 120 clicks in ten minutes, where a few would swing it. It is clamped because a
      # ban or an unban moves clicks that were read long before.
      - record: job:adflow_invalid_share:ratio10m
        expr: >-
          clamp(sum by (job) (delta(adflow_invalid_clicks[10m])) / 600 / (job:adflow_clicks:rate10m > 0.2), 0, 1)

      - record: job:adflow_bans:delta10m
        expr: clamp_min(sum by (job) (delta(adflow_banned_users[10m])), 0)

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
          description: "It is restoring, warming up, waiting, stuck or without Kafka. Its /readyz says which."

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

      - alert: AdflowTopicStalled
        expr: max by (job, topic) (adflow_topic_stalled) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "An open transaction holds back {{ $labels.topic }}"
          description: "The records behind it wait, and so do their days. `adflow status` gives the offset."

      - alert: AdflowJobPaused
        expr: max by (job, input) (adflow_paused) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.input }} job is paused"
          description: "`adflow status` names the topic and the cause."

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
        # The partitions are summed before they are compared, because a loss is often found just after a
        # start or a rebalance, when its own series has no earlier value.
        expr: >-
          sum by (job, input) (max by (job, input, partition) (last_over_time(adflow_records_lost_total[1h])))
          > sum by (job, input) (max by (job, input, partition) (last_over_time(adflow_records_lost_total[7d] offset 1h)))
        labels: { severity: critical }
        annotations:
          summary: "Kafka deleted {{ $labels.input }} records before they were read"
          description: "The counts lack them. `adflow status` gives the number; lengthen the topic's retention."

      - alert: AdflowInputTruncated
        expr: >-
          sum by (job, input) (max by (job, input, partition) (last_over_time(adflow_records_truncated_total[1h])))
          > sum by (job, input) (max by (job, input, partition) (last_over_time(adflow_records_truncated_total[7d] offset 1h)))
        labels: { severity: warning }
        annotations:
          summary: "Kafka lost the end of a partition of the {{ $labels.input }} input"
          description: "What was read stays counted, once. Look for an unclean election or a broker's power cut."

      - alert: AdflowWarning
        expr: adflow_warnings > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "The worker {{ $labels.instance }} has had a warning for 30 minutes"
          description: "`adflow status` shows it, such as settings that differ or a clock that is ahead."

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
          summary: "The worker {{ $labels.instance }} keeps restarting its work"
          description: "Its log gives the cause each time that it changes."

      - alert: AdflowAdsFileWrong
        expr: adflow_ads_file_wrong == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The ads file of {{ $labels.instance }} cannot be applied"
          description: "The earlier prices stay, and no day closes. `adflow status` gives the line and the cause."

      - alert: AdflowUnpricedClicks
        expr: sum by (job) (adflow_unpriced_clicks) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanize }} valid clicks of {{ $labels.job }} have no price"
          description: "`adflow bill` names their ads. Add those to the ads file before the days close."

      - alert: AdflowNewSuspect
        # The counter starts again with each worker, so the gauge catches what comes in between.
        expr: >-
          sum by (job, finding) (increase(adflow_new_suspects_total[2h])) > 0
          or (
            max by (job, finding) (adflow_suspects) > 0
            unless max by (job, finding) (adflow_suspects)
              <= max by (job, finding) (last_over_time(adflow_suspects[1d] offset 2h))
          )
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} has a new suspect: {{ $labels.finding }}"
          description: "`adflow suspects` gives the evidence, and a rule or a credit."

      - alert: AdflowBanJump
        expr: >-
          job:adflow_bans:delta10m >= 10
          unless job:adflow_bans:delta10m <= 5 * avg_over_time(job:adflow_bans:delta10m[6h] offset 15m)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} banned {{ $value | humanize }} users in ten minutes, far more than usual"
          description: "It may be an attack, a new rule or an imported list. `adflow blacklist` gives the causes."

      - alert: AdflowInvalidShareJump
        expr: >-
          job:adflow_invalid_share:ratio10m
          > avg_over_time(job:adflow_invalid_share:ratio10m[6h] offset 15m) + 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the clicks of {{ $labels.job }} are invalid, far more than usual"
          description: "`adflow counts --by reason` and `--by publisher` show where. A ban or a changed rule also takes back earlier clicks."

      - alert: AdflowTrafficSpike
        # It takes 60 clicks in ten minutes, so that chance alone does not treble a small network's rate.
        # The last line waits for an hour of history, since the first rates after a start are too low.
        expr: >-
          job:adflow_clicks:rate10m > 3 * avg_over_time(job:adflow_clicks:rate10m[1h] offset 15m)
          and job:adflow_clicks:rate10m > 0.1
          and job:adflow_clicks:rate10m offset 1h
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} reads {{ $value | humanize }} clicks a second, over three times as many as before"
          description: "It may be a campaign, an attack, a tracker's resends or a backlog. `adflow ledger` counts the duplicates."

      - alert: AdflowTrafficHalted
        expr: job:adflow_clicks:rate10m < 0.001 and avg_over_time(job:adflow_clicks:rate10m[1d]) > 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} has read no click for 15 minutes"
          description: "If `adflow status` shows no lag, the producers have stopped, or the `where` condition no longer fits."
