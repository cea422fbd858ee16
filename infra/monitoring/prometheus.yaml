global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # One address for each application: any replica answers for all of them.
  - job_name: paceline
    # With PACELINE_API_KEY set:
    # authorization: {credentials_file: /etc/paceline/api-key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
