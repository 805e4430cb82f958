rule_files: [../../deploy/prometheus/rules.yml]
evaluation_interval: 30s
tests:
  - interval: 1m
    input_series:
      - {series: 'mocodad_camera_offline{camera="yard",instance="a"}', values: _ _ 1x9}
      - {series: 'mocodad_camera_problem{camera="hall",problem="black",instance="a"}', values: _ _ 1x9}
      - {series: 'mocodad_store_up{instance="a"}', values: 1 1 0x9}
      - {series: 'up{job="mocodad",instance="a"}', values: 1 1 0x9}
      - {series: 'mocodad_refusals_total{reason="overloaded",instance="a"}', values: 0 0 0+9x9}
      - {series: 'mocodad_frame_latency_seconds_bucket{le="0.25",instance="b"}', values: 0+90x11}
      - {series: 'mocodad_frame_latency_seconds_bucket{le="1",instance="b"}', values: 0+100x11}
      - {series: 'mocodad_frame_latency_seconds_bucket{le="+Inf",instance="b"}', values: 0+100x11}
      - {series: 'mocodad_deliveries_total{receiver="hook",result="failed"}', values: 0+2x11}
      - {series: 'mocodad_windows_failed_total{instance="a"}', values: 0+50x11}
      - {series: 'mocodad_windows_scored_total{instance="a"}', values: 0+900x11}
      - {series: 'mocodad_windows_failed_total{instance="b"}', values: 0+1x11}
      - {series: 'mocodad_windows_scored_total{instance="b"}', values: 0+900x11}
    alert_rule_test:
      - eval_time: 8m
        alertname: MocodadWindowsFailing
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "The model on a is down, or fails on windows."}
      - eval_time: 8m
        alertname: MocodadCameraImpaired
        exp_alerts:
          - exp_labels: {camera: hall, problem: black, severity: warning}
            exp_annotations: {summary: "Camera hall cannot see: black."}
      - {eval_time: 1m, alertname: MocodadCameraOffline}
      - {eval_time: 1m, alertname: MocodadOverloaded}
      - {eval_time: 1m, alertname: MocodadStoreDown}
      - eval_time: 8m
        alertname: MocodadCameraOffline
        exp_alerts:
          - exp_labels: {camera: yard, severity: warning}
            exp_annotations: {summary: Camera yard sends no frames.}
      - eval_time: 8m
        alertname: MocodadOverloaded
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: a refuses work or answers late.}
          - exp_labels: {instance: b, severity: warning}
            exp_annotations: {summary: b refuses work or answers late.}
      - eval_time: 8m
        alertname: MocodadStoreDown
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a cannot write to Redis, so incidents are not saved."}
      - eval_time: 8m
        alertname: MocodadAlertsUndelivered
        exp_alerts:
          - exp_labels: {receiver: hook, severity: critical}
            exp_annotations: {summary: Alerts do not reach hook.}
      - eval_time: 8m
        alertname: MocodadDown
        exp_alerts:
          - exp_labels: {instance: a, job: mocodad, severity: critical}
            exp_annotations: {summary: a does not answer.}
