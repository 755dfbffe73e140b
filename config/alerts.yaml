# Prometheus alert rules for optail. Every daemon of a pool reports every shard, so those alerts join them.
groups:
  - name: optail
    rules:
      - alert: OptailDown
        # A target that once served optail's metrics, whatever its job is called.
        expr: up == 0 and on (job, instance) max_over_time(optail_build_info[1d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "optail at {{ $labels.instance }} does not answer"

      - alert: OptailNotReady
        expr: optail_problem == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} is not ready ({{ $labels.kind }}); /readyz says why"

      - alert: OptailLagging
        expr: max by (stream, shard) (optail_lag_seconds) > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }} is {{ $value }} s behind on {{ $labels.shard }}"

      - alert: OptailOplogHeadroomLow
        expr: min by (stream, shard) (optail_oplog_headroom_seconds) < 3600
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} is within an hour of losing history on {{ $labels.shard }}; enlarge the oplog"

      - alert: OptailShardUnowned
        expr: max by (stream, shard) (optail_shard_owned) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No daemon of {{ $labels.stream }} streams {{ $labels.shard }}"

      - alert: OptailHistorySkipped
        # A gap is most often skipped at start, so the first scrape already counts it.
        expr: increase(optail_gaps_total[15m]) > 0 or (optail_gaps_total > 0 unless optail_gaps_total offset 15m)
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.stream }} has skipped lost history"

      - alert: OptailDeadLetters
        expr: >-
          increase(optail_dead_letters_total[15m]) > 0
          or (optail_dead_letters_total > 0 unless optail_dead_letters_total offset 15m)
        labels:
          severity: warning
        annotations:
          summary: "Kafka has rejected events of {{ $labels.stream }}; see its dead-letter topic"

      - alert: OptailReloadFailed
        expr: optail_reload_failed == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.stream }} still has its old settings after a SIGHUP; optail status says why"

      - alert: OptailPoolSettingsPending
        expr: optail_pool_settings_pending == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A daemon of {{ $labels.stream }} has other rules than its pool; correct it, or finish the restart"
