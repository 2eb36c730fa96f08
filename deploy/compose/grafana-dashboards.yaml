apiVersion: 1
providers:
  - {name: meshmq, type: file, options: {path: /etc/dashboards}}
