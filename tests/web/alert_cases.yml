# Cases for `promtool test rules`. The app takes 10 clicks a second, of which 5% are invalid, for two hours.
rule_files: [../../docker/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: steady traffic raises nothing at the start, at a rebalance or at an unban
    interval: 1m
    input_series:
      - { series: 'up{job="adflow"}', values: 1x180 }
      - series: adflow_records_read_total{job="adflow", instance="a", partition="0", input="clicks"}
        values: 1000000+600x120 stale
      - series: adflow_records_read_total{job="adflow", instance="b", partition="0", input="clicks"}
        values: _x122 1073200+600x58
      - series: adflow_records_skipped_total{job="adflow", instance="a", partition="0", input="clicks"}
        values: 0x120 stale
      - series: adflow_records_skipped_total{job="adflow", instance="b", partition="0", input="clicks"}
        values: _x122 0x58
      - series: adflow_invalid_clicks{job="adflow", instance="a", partition="0"}
        values: 50000+30x60 10000+30x59 stale
      - series: adflow_invalid_clicks{job="adflow", instance="b", partition="0"}
        values: _x122 11830+30x58
    promql_expr_test:
      - { expr: "count(count_over_time(ALERTS[3h]))", eval_time: 3h, exp_samples: [] }
      - expr: round(job:adflow_invalid_share:ratio10m, 0.01)
        eval_time: 3h
        exp_samples: [{ labels: '{job="adflow"}', value: 0.05 }]

  - name: the invalid share jumps to 40%
    interval: 1m
    input_series:
      - &up { series: 'up{job="adflow"}', values: 1x180 }
      - &none_skipped
        series: adflow_records_skipped_total{job="adflow", partition="0", input="clicks"}
        values: 0x180
      - &steady
        series: adflow_records_read_total{job="adflow", partition="0", input="clicks"}
        values: 0+600x180
      - { series: 'adflow_invalid_clicks{job="adflow", partition="0"}', values: 0+30x120 3840+240x59 }
    promql_expr_test:
      - &quiet_before { expr: "count(count_over_time(ALERTS[2h]))", eval_time: 2h, exp_samples: [] }
      - expr: ALERTS
        eval_time: 2h15m
        exp_samples:
          - labels: ALERTS{alertname="AdflowInvalidShareJump", alertstate="firing", job="adflow", severity="warning"}
            value: 1

  - name: traffic grows fivefold
    interval: 1m
    input_series:
      - *up
      - *none_skipped
      - series: adflow_records_read_total{job="adflow", partition="0", input="clicks"}
        values: 0+600x120 75000+3000x59
    promql_expr_test:
      - *quiet_before
      - expr: ALERTS
        eval_time: 2h15m
        exp_samples:
          - labels: ALERTS{alertname="AdflowTrafficSpike", alertstate="firing", job="adflow", severity="warning"}
            value: 1

  - name: clicks stop, while skipped views keep coming
    interval: 1m
    input_series:
      - *up
      - *steady
      - series: adflow_records_skipped_total{job="adflow", partition="0", input="clicks"}
        values: 0x120 600+600x59
    promql_expr_test:
      - *quiet_before
      - expr: ALERTS
        eval_time: 3h
        exp_samples:
          - labels: ALERTS{alertname="AdflowTrafficHalted", alertstate="firing", job="adflow", severity="critical"}
            value: 1

  - name: a few clicks after a silence are no spike, no jump and no halt
    interval: 1m
    input_series:
      - *up
      - *none_skipped
      - series: adflow_records_read_total{job="adflow", partition="0", input="clicks"}
        values: 0+1x100 100x19 105+5x19 200x39
      - { series: 'adflow_invalid_clicks{job="adflow", partition="0"}', values: 0x120 5+5x19 100x39 }
    promql_expr_test:
      - { expr: "count(count_over_time(ALERTS[3h]))", eval_time: 3h, exp_samples: [] }
