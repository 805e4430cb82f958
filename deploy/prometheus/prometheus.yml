global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: mocodad
    authorization:
      credentials_file: /mocodad/token
    static_configs:
      - targets: ["mocodad:8000"]
