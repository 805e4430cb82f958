apiVersion: 1
providers:
  - name: mocodad
    options:
      path: /etc/grafana/provisioning/dashboards
