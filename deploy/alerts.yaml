# Prometheus rules for a scrape job named replaysvc. docs/operations.md says what to do about each.
groups:
  - name: replaysvc
    rules:
      - alert: ReplayShardDown
        expr: up{job="replaysvc"} == 0 or replaysvc_ready == 0
        for: 5m
        labels: {severity: critical}
      # increase() needs two samples in its window, so it misses a counter that first appears at 1, or that
      # rose while nothing was scraped. The next two rules therefore also compare the counter with the last
      # value that was seen before the window. The damage count outlasts restarts, so it looks far back.
      - alert: ReplayDataDamaged
        expr: >-
          increase(replaysvc_damaged_files_total[1h]) > 0
          or (
            last_over_time(replaysvc_damaged_files_total[1h]) > 0
            unless last_over_time(replaysvc_damaged_files_total[1h])
              == last_over_time(replaysvc_damaged_files_total[15d] offset 1h)
          )
        labels: {severity: critical}
      # The last clause is for a server that restarted and failed just as often again before its next scrape.
      - alert: ReplayRequestsFailing
        expr: >-
          increase(replaysvc_requests_total{outcome=~"StorageFull|StorageError|InternalError"}[5m]) > 0
          or (
            last_over_time(replaysvc_requests_total{outcome=~"StorageFull|StorageError|InternalError"}[5m]) > 0
            unless last_over_time(replaysvc_requests_total[5m]) == last_over_time(
              replaysvc_requests_total{outcome=~"StorageFull|StorageError|InternalError"}[1d] offset 5m
            )
          )
          or (
            replaysvc_requests_total{outcome=~"StorageFull|StorageError|InternalError"} > 0
            and on (job, instance) time() - process_start_time_seconds < 300
          )
        labels: {severity: critical}
      - alert: ReplayDiskFilling
        expr: replaysvc_disk_free_bytes / replaysvc_disk_size_bytes < 0.1
        for: 10m
        labels: {severity: warning}
      - alert: ReplayDiskSlow
        expr: rate(replaysvc_fsync_seconds_sum[5m]) / rate(replaysvc_fsync_seconds_count[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
      - alert: ReplayShardBusy
        expr: rate(process_cpu_seconds_total{job="replaysvc"}[5m]) > 0.8
        for: 15m
        labels: {severity: warning}
      - alert: ReplayActorsSilent
        expr: >-
          sum by (table) (rate(replaysvc_inserted_steps_total[5m])) == 0
          and sum by (table) (replaysvc_writers) > 0
        for: 15m
        labels: {severity: warning}
