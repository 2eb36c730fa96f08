global: {scrape_interval: 10s, evaluation_interval: 10s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: meshmq
    authorization: {credentials_file: /etc/meshmq/metrics-token}
    static_configs:
      - targets: ["eu1:8080", "eu2:8080", "eu3:8080", "us1:8080", "ap1:8080"]
    # The standby is optional, so it is scraped only while its name resolves.
    dns_sd_configs:
      - {names: [eu-s1], type: A, port: 8080, refresh_interval: 10s}
