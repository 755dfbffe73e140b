# promtool test rules config/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: up{job="cdc",instance="a"}
        values: 1 1 0+0x10
      - series: optail_build_info{job="cdc",instance="a"}
        values: 1 1 stale
      - series: up{job="other",instance="b"}
        values: 0+0x12
    alert_rule_test:
      - { alertname: OptailDown, eval_time: 3m, exp_alerts: [] }
      - alertname: OptailDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: critical, job: cdc, instance: a }
            exp_annotations:
              summary: "optail at a does not answer"

  - interval: 1m
    input_series:
      - series: optail_problem{stream="shop",kind="starting"}
        values: 1 0+0x10
      - series: optail_problem{stream="shop",kind="majority"}
        values: 0 0 1+0x10
    alert_rule_test:
      - { alertname: OptailNotReady, eval_time: 3m, exp_alerts: [] }
      - alertname: OptailNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: critical, stream: shop, kind: majority }
            exp_annotations:
              summary: "shop is not ready (majority); /readyz says why"

  - interval: 1m
    input_series:
      - series: optail_lag_seconds{stream="shop",shard="s0",instance="a"}
        values: 90+0x10
      - series: optail_lag_seconds{stream="shop",shard="s0",instance="b"}
        values: 88+0x10
      - series: optail_lag_seconds{stream="shop",shard="s1",instance="a"}
        values: 0+0x10
    alert_rule_test:
      - { alertname: OptailLagging, eval_time: 4m, exp_alerts: [] }
      - alertname: OptailLagging
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, stream: shop, shard: s0 }
            exp_annotations:
              summary: "shop is 90 s behind on s0"

  - interval: 1m
    input_series:
      - series: optail_oplog_headroom_seconds{stream="shop",shard="s0",instance="a"}
        values: 3700-60x10
      - series: optail_oplog_headroom_seconds{stream="shop",shard="s1",instance="a"}
        values: 90000+0x10
    alert_rule_test:
      - { alertname: OptailOplogHeadroomLow, eval_time: 6m, exp_alerts: [] }
      - alertname: OptailOplogHeadroomLow
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, stream: shop, shard: s0 }
            exp_annotations:
              summary: "shop is within an hour of losing history on s0; enlarge the oplog"

  - interval: 1m
    input_series:
      - series: optail_shard_owned{stream="shop",shard="s0",instance="a"}
        values: 1+0x4 0+0x5
      - series: optail_shard_owned{stream="shop",shard="s0",instance="b"}
        values: 0+0x10
    alert_rule_test:
      - { alertname: OptailShardUnowned, eval_time: 4m, exp_alerts: [] }
      - alertname: OptailShardUnowned
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: critical, stream: shop, shard: s0 }
            exp_annotations:
              summary: "No daemon of shop streams s0"

  - interval: 1m
    input_series:
      - series: optail_gaps_total{stream="shop"}
        values: 1+0x30
    alert_rule_test:
      - { alertname: OptailHistorySkipped, eval_time: 20m, exp_alerts: [] }
      - alertname: OptailHistorySkipped
        eval_time: 1m
        exp_alerts:
          - exp_labels: { severity: critical, stream: shop }
            exp_annotations:
              summary: "shop has skipped lost history"

  - interval: 1m
    input_series:
      - series: optail_dead_letters_total{stream="shop"}
        values: 0+0x20 3+0x10
    alert_rule_test:
      - { alertname: OptailDeadLetters, eval_time: 19m, exp_alerts: [] }
      - alertname: OptailDeadLetters
        eval_time: 22m
        exp_alerts:
          - exp_labels: { severity: warning, stream: shop }
            exp_annotations:
              summary: "Kafka has rejected events of shop; see its dead-letter topic"

  - interval: 1m
    input_series:
      - series: optail_reload_failed{stream="shop"}
        values: 0+0x4 1+0x10
    alert_rule_test:
      - { alertname: OptailReloadFailed, eval_time: 7m, exp_alerts: [] }
      - alertname: OptailReloadFailed
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, stream: shop }
            exp_annotations:
              summary: "shop still has its old settings after a SIGHUP; optail status says why"

  - interval: 1m
    input_series:
      - series: optail_pool_settings_pending{stream="shop"}
        values: 1+0x20
    alert_rule_test:
      - { alertname: OptailPoolSettingsPending, eval_time: 10m, exp_alerts: [] }
      - alertname: OptailPoolSettingsPending
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, stream: shop }
            exp_annotations:
              summary: "A daemon of shop has other rules than its pool; correct it, or finish the restart"
