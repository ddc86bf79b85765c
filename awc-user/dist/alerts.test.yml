# Run with: promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a restart is not an outage
    interval: 1m
    input_series:
      - {series: 'up{job="awc"}', values: 1 0 1 1 1 0x5}
      - {series: 'up{job="other"}', values: 0x10}
    alert_rule_test:
      - alertname: AwcDown
        eval_time: 2m
      - alertname: AwcDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: awc}
            exp_annotations:
              summary: "awcd is not answering, so nothing protects these disks."
              runbook: runbook.md#the-daemon-is-down

  - name: a full cache is normal, and twice the reserve is not
    interval: 1m
    input_series:
      - {series: 'awc_volume_free_bytes{volume="/srv"}', values: 2048x20}
      - {series: 'awc_volume_reserve_bytes{volume="/srv"}', values: 1024x20}
      - {series: 'awc_volume_pressure_state{volume="/srv"}', values: 2x20}
      - {series: 'awc_volume_free_bytes{volume="/ok"}', values: 3000x20}
      - {series: 'awc_volume_reserve_bytes{volume="/ok"}', values: 1024x20}
      - {series: 'awc_volume_pressure_state{volume="/ok"}', values: 1x20}
    alert_rule_test:
      - alertname: AwcVolumeLow
        eval_time: 14m
      - alertname: AwcVolumeLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, volume: /srv}
            exp_annotations:
              summary: "/srv has only 2kiB free."
              runbook: runbook.md#a-volume-is-filling

  - name: level 3 must last
    interval: 1m
    input_series:
      - {series: 'awc_volume_pressure_state{volume="/srv"}', values: 3 3 2 3x10}
      - {series: 'awc_volume_pressure_state{volume="/ok"}', values: 2x12}
    alert_rule_test:
      - alertname: AwcVolumeRefusingMounts
        eval_time: 6m
      - alertname: AwcVolumeRefusingMounts
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, volume: /srv}
            exp_annotations:
              summary: "/srv is at level 3: it is short of space or inodes, or stalled."
              runbook: runbook.md#a-volume-is-filling

  - name: one scrape at level 4 or 5 is enough
    interval: 1m
    input_series:
      - {series: 'awc_volume_pressure_state{volume="/srv"}', values: 0 3 3 5 0x5}
    alert_rule_test:
      - alertname: AwcVolumeWritesAtRisk
        eval_time: 2m
      - alertname: AwcVolumeWritesAtRisk
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, volume: /srv}
            exp_annotations:
              summary: "/srv has reached level 5: writes may fail."
              runbook: runbook.md#a-volume-is-filling

  - name: a trend counts only once eviction has begun
    interval: 1m
    input_series:
      - {series: 'awc_volume_free_bytes{volume="/srv"}', values: 1000-10x30}
      - {series: 'awc_volume_pressure_state{volume="/srv"}', values: 1x30}
      - {series: 'awc_volume_free_bytes{volume="/ok"}', values: 1000-10x30}
      - {series: 'awc_volume_pressure_state{volume="/ok"}', values: 0x30}
    alert_rule_test:
      - alertname: AwcVolumeFillingUp
        eval_time: 10m
      - alertname: AwcVolumeFillingUp
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, volume: /srv}
            exp_annotations:
              summary: "/srv will be full within four hours at this rate."
              runbook: runbook.md#a-volume-is-filling

  - name: a moment of stall passes
    interval: 1m
    input_series:
      - {series: 'awc_volume_stall_ratio{volume="/srv",kind="some",source="ebpf"}', values: 0.9 0.1 0.1 0.75x5}
      - {series: 'awc_volume_stall_ratio{volume="/srv",kind="full",source="ebpf"}', values: 0x8}
    alert_rule_test:
      - alertname: AwcVolumeStalled
        eval_time: 3m
      - alertname: AwcVolumeStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, volume: /srv}
            exp_annotations:
              summary: "/srv is stalled 75% of the time."
              runbook: runbook.md#a-disk-is-stalled

  - name: a hung device, and a hung filesystem
    interval: 1m
    input_series:
      - {series: 'awc_volume_stall_ratio{volume="/srv",kind="full",source="ebpf"}', values: 0 0 0 1x5}
      - {series: 'awc_volume_reading_age_seconds{volume="/nfs"}', values: 1 1 60+60x5}
    alert_rule_test:
      - alertname: AwcVolumeHung
        eval_time: 2m
      - alertname: AwcVolumeHung
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, volume: /srv}
            exp_annotations:
              summary: "/srv completes no I/O, or does not report its free space."
              runbook: runbook.md#a-disk-is-stalled
          - exp_labels: {severity: critical, volume: /nfs}
            exp_annotations:
              summary: "/nfs completes no I/O, or does not report its free space."
              runbook: runbook.md#a-disk-is-stalled

  - name: one probe of several
    interval: 1m
    input_series:
      - {series: 'awc_probe_attached{probe="io_wait"}', values: 0x10}
      - {series: 'awc_probe_attached{probe="block_io"}', values: 1x10}
    alert_rule_test:
      - alertname: AwcProbeDetached
        eval_time: 4m
      - alertname: AwcProbeDetached
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, probe: io_wait}
            exp_annotations:
              summary: "The probe io_wait is not attached."
              runbook: runbook.md#attribution-is-incomplete

  - name: other lost events cost no bytes
    interval: 1m
    input_series:
      - {series: 'awc_probe_lost_events_total{kind="account_overflow"}', values: 0+5x20}
      - {series: 'awc_probe_lost_events_total{kind="wait"}', values: 0+5x20}
    alert_rule_test:
      - alertname: AwcAccountsExhausted
        eval_time: 10m
      - alertname: AwcAccountsExhausted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, kind: account_overflow}
            exp_annotations:
              summary: "Writes are charged to _other for want of accounts."
              runbook: runbook.md#attribution-is-incomplete

  - name: opening it is not a fault
    interval: 1m
    input_series:
      - {series: 'awc_database_state{state="ready"}', values: 0 1 1 0x10}
      - {series: 'awc_database_state{state="opening"}', values: 1 0x12}
    alert_rule_test:
      - alertname: AwcDatabaseUnwritable
        eval_time: 6m
      - alertname: AwcDatabaseUnwritable
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, state: ready}
            exp_annotations:
              summary: "The state database takes no writes."
              runbook: runbook.md#the-database-takes-no-writes

  - name: a new failure, and not a counter that restarted
    interval: 1m
    input_series:
      - {series: 'awc_cache_failed_reads_total{tenant="build"}', values: 7 7 0 0 2 2}
    alert_rule_test:
      - alertname: AwcReadsFailing
        eval_time: 3m
      - alertname: AwcReadsFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, tenant: build}
            exp_annotations:
              summary: "Reads of build are failing with EIO."
              runbook: runbook.md#reads-are-failing

  - name: one object is enough
    interval: 1m
    input_series:
      - {series: 'awc_cache_corrupt_objects_total{tenant="build"}', values: 0 0 0 1 1}
    alert_rule_test:
      - alertname: AwcCacheCorrupt
        eval_time: 2m
      - alertname: AwcCacheCorrupt
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: build}
            exp_annotations:
              summary: "Cached objects of build have failed their hash."
              runbook: runbook.md#reads-are-failing

  - name: steady refusals, and not one burst
    interval: 1m
    input_series:
      - {series: 'awc_refusals_total{limit="quota.max_mounts_per_host"}', values: 0+1x20}
      - {series: 'awc_refusals_total{limit="api.max_waiters"}', values: 0 900x20}
    alert_rule_test:
      - alertname: AwcLimitRefusing
        eval_time: 10m
      - alertname: AwcLimitRefusing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, limit: quota.max_mounts_per_host}
            exp_annotations:
              summary: "Requests keep being refused at quota.max_mounts_per_host."
              runbook: runbook.md#a-limit-keeps-refusing
