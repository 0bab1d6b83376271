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

  - name: a network with 3,000 clicks a day has a wave, and later four times its usual clicks
    interval: 1m
    input_series:
      - *up
      - *none_skipped
      - series: adflow_records_read_total{job="adflow", partition="0", input="clicks"}
        values: 0+2x79 163+5x19 260+2x29 328+10x50
    promql_expr_test:
      - *quiet_before
      - expr: ALERTS
        eval_time: 2h28m
        exp_samples:
          - labels: ALERTS{alertname="AdflowTrafficSpike", alertstate="firing", job="adflow", severity="warning"}
            value: 1

  - name: two bans a minute are usual, also through a rebalance, and twenty are a jump
    interval: 1m
    input_series:
      - *up
      - { series: 'adflow_banned_users{job="adflow", instance="a", partition="0"}', values: 5000x20 5000+2x60 stale }
      - { series: 'adflow_banned_users{job="adflow", instance="b", partition="0"}', values: _x83 5124+2x67 5280+20x29 }
    promql_expr_test:
      - { expr: "count(count_over_time(ALERTS[80m]))", eval_time: 2h30m, exp_samples: [] }
      - expr: ALERTS
        eval_time: 2h40m
        exp_samples:
          - labels: ALERTS{alertname="AdflowBanJump", alertstate="firing", job="adflow", severity="warning"}
            value: 1

  - name: a wrong ads file and unpriced clicks are told once they last
    interval: 1m
    input_series:
      - *up
      - { series: 'adflow_ads_file_wrong{job="adflow"}', values: 0x30 1x2 0x90 1x60 }
      - { series: 'adflow_unpriced_clicks{job="adflow", partition="0"}', values: 0x30 9x8 0x84 9x60 }
    promql_expr_test:
      - { expr: 'count(count_over_time(ALERTS{alertstate="firing"}[2h]))', eval_time: 2h, exp_samples: [] }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2h30m
        exp_samples:
          - { labels: '{alertname="AdflowAdsFileWrong"}', value: 1 }
          - { labels: '{alertname="AdflowUnpricedClicks"}', value: 1 }

  - name: a suspect is told at first, when it takes another's place, and when it comes during a restart
    interval: 10m
    input_series:
      - { series: 'adflow_suspects{job="adflow", finding="crowd"}', values: 1x41 stale _ 1x9 }
      - { series: 'adflow_new_suspects_total{job="adflow", finding="crowd"}', values: 0x20 1x20 stale _ 0x9 }
      - { series: 'adflow_suspects{job="adflow", finding="metronome"}', values: 0x41 stale _ 1x9 }
      - { series: 'adflow_new_suspects_total{job="adflow", finding="metronome"}', values: 0x41 stale _ 0x9 }
    promql_expr_test:
      - &crowd
        expr: count by (finding) (ALERTS{alertname="AdflowNewSuspect"})
        eval_time: 1h
        exp_samples: [{ labels: '{finding="crowd"}', value: 1 }]
      - { <<: *crowd, eval_time: 3h, exp_samples: [] }
      - { <<: *crowd, eval_time: 4h }
      - { <<: *crowd, eval_time: 6h30m, exp_samples: [] }
      - { <<: *crowd, eval_time: 8h, exp_samples: [{ labels: '{finding="metronome"}', value: 1 }] }
