# A fault of the cache costs recomputation and fails no request, so none of these is critical.
groups:
  - name: tierkv
    rules:
      - alert: TierkvDown
        expr: up{job="tierkv"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.node }} does not answer, so the engines there may be recomputing everything.
      - alert: TierkvEngineWithoutCache
        # An idle engine keeps the last value that it reported.
        expr: vllm:tierkv_up == 0 and on (instance, engine) rate(vllm:prompt_tokens_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: vLLM at {{ $labels.instance }} is serving without its cache. Its log says why.
      - alert: TierkvDriveUnhealthy
        expr: tierkv_drive_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The drive of {{ $labels.path }} on {{ $labels.node }} is failing, stalled or missing.
      - alert: TierkvDriveFull
        expr: tierkv_drive_health{health="full"} == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: The file system of {{ $labels.path }} on {{ $labels.node }} has less room than the cache was given.
      - alert: TierkvDamage
        expr: increase(tierkv_damaged_blocks_total[1h]) + increase(tierkv_damaged_files_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.node }} has found damaged data, and gave misses for it. Check the drives.
      - alert: TierkvDroppingBlocks
        expr: rate(tierkv_dropped_blocks_total[10m]) > 0.1 * rate(tierkv_stored_blocks_total[10m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The daemon on {{ $labels.node }} drops more than one block for each ten that it stores.
      - alert: TierkvSlowLoads
        expr: histogram_quantile(0.99, rate(tierkv_load_seconds_bucket[10m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.node }}, more than 1% of the loads from the {{ $labels.tier }} tier take over 5 s.
      - alert: TierkvTimeouts
        expr: rate(tierkv_timeouts_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Waits keep running out in the daemon on {{ $labels.node }}.
      - alert: TierkvCopiesFailing
        expr: rate(tierkv_device_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Copies keep failing in the workers of an engine on {{ $labels.node }}.
      - alert: TierkvSharedTierFailing
        expr: rate(tierkv_remote_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls from {{ $labels.node }} to the shared tier keep failing.
