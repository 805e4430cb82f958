groups:
  - name: mocodad
    rules:
      - alert: MocodadCameraOffline
        expr: max by (camera) (mocodad_camera_offline) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Camera {{ $labels.camera }} sends no frames."

      - alert: MocodadCameraImpaired
        expr: max by (camera, problem) (mocodad_camera_problem) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Camera {{ $labels.camera }} cannot see: {{ $labels.problem }}."

      - alert: MocodadOverloaded
        expr: >-
          sum by (instance) (rate(mocodad_refusals_total{reason="overloaded"}[2m])) > 0
          or histogram_quantile(0.99,
            sum by (instance, le) (rate(mocodad_frame_latency_seconds_bucket[2m]))) > 0.25
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses work or answers late."

      - alert: MocodadStoreDown
        expr: mocodad_store_up == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to Redis, so incidents are not saved."

      - alert: MocodadWindowsFailing
        expr: >-
          rate(mocodad_windows_failed_total[2m]) > 0.01 * rate(mocodad_windows_scored_total[2m])
          or mocodad_model_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The model on {{ $labels.instance }} is down, or fails on windows."

      - alert: MocodadAlertsUndelivered
        expr: >-
          sum by (receiver) (rate(mocodad_deliveries_total{result!="delivered"}[5m])) > 0
          unless sum by (receiver) (rate(mocodad_deliveries_total{result="delivered"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Alerts do not reach {{ $labels.receiver }}."

      - alert: MocodadDown
        expr: up{job="mocodad"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
