# Three regions: eu, of three nodes, and us and ap, of one each. Links cross the network `wan`.
#
#   docker compose -f deploy/compose.yaml up --build --detach
#
# `--profile standby` gives eu a standby in a fourth region. docs/deploying.md has the rest.
name: meshmq

x-locked-down: &locked-down
  image: ${IMAGE:-meshmq:local}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-node: &node
  <<: *locked-down
  pull_policy: never
  restart: on-failure
  stop_grace_period: 30s
  depends_on:
    secrets: {condition: service_completed_successfully}

x-settings: &settings
  MESHMQ_ADMIN_PASSWORD_FILE: /etc/meshmq/admin-password
  MESHMQ_LINK_SECRET_FILE: /etc/meshmq/link-secret
  MESHMQ_METRICS_TOKEN_FILE: /etc/meshmq/metrics-token
  MESHMQ_TLS_CA: /etc/meshmq/ca.crt

# With EU_STANDBY=true, these nodes return as the standby of eu-s1, after it was promoted by force.
x-eu-settings: &eu-settings
  <<: *settings
  MESHMQ_SITE: eu
  MESHMQ_PEER: eu1.region,eu2.region,eu3.region${EU_STANDBY:+,eu-s1}
  MESHMQ_STANDBY: ${EU_STANDBY:-}
  MESHMQ_SECRET_FILE: /etc/meshmq/eu-secret

services:
  secrets:
    <<: *locked-down
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE, MESHMQ_COMPILE]
    entrypoint: [sh, /secrets.sh]
    network_mode: none
    healthcheck: {disable: true}
    volumes:
      - secrets:/etc/meshmq
      - scraper:/var/lib/meshmq
      - ./compose/secrets.sh:/secrets.sh:ro

  eu1:
    <<: *node
    environment:
      <<: *eu-settings
      MESHMQ_NAME: eu1
      MESHMQ_ADVERTISE: eu1.region
      MESHMQ_TLS_PEER_CERT: /etc/meshmq/eu1.crt
      MESHMQ_TLS_PEER_KEY: /etc/meshmq/eu1.key
    networks: {eu: {aliases: [eu1.region]}, wan: {}}
    volumes: ["eu1:/var/lib/meshmq", "secrets:/etc/meshmq:ro"]
    ports:
      - 127.0.0.1:${EU_HTTP_PORT:-8080}:8080
      - 127.0.0.1:${EU_NATIVE_PORT:-5550}:5550
      - 127.0.0.1:${EU_MQTT_PORT:-1883}:1883
      - 127.0.0.1:${EU_AMQP_PORT:-5672}:5672

  eu2:
    <<: *node
    environment:
      <<: *eu-settings
      MESHMQ_NAME: eu2
      MESHMQ_ADVERTISE: eu2.region
      MESHMQ_TLS_PEER_CERT: /etc/meshmq/eu2.crt
      MESHMQ_TLS_PEER_KEY: /etc/meshmq/eu2.key
    networks: {eu: {aliases: [eu2.region]}, wan: {}}
    volumes: ["eu2:/var/lib/meshmq", "secrets:/etc/meshmq:ro"]

  eu3:
    <<: *node
    environment:
      <<: *eu-settings
      MESHMQ_NAME: eu3
      MESHMQ_ADVERTISE: eu3.region
      MESHMQ_TLS_PEER_CERT: /etc/meshmq/eu3.crt
      MESHMQ_TLS_PEER_KEY: /etc/meshmq/eu3.key
    networks: {eu: {aliases: [eu3.region]}, wan: {}}
    volumes: ["eu3:/var/lib/meshmq", "secrets:/etc/meshmq:ro"]

  # The standby of eu, in a region of its own. It dials us and ap, since they list only eu1 to eu3.
  eu-s1:
    <<: *node
    profiles: [standby]
    environment:
      <<: *eu-settings
      MESHMQ_NAME: eu-s1
      MESHMQ_ADVERTISE: eu-s1
      MESHMQ_PEER: eu1,eu2,eu3
      MESHMQ_STANDBY: "true"
      MESHMQ_LINK: us1,ap1
      MESHMQ_TLS_PEER_CERT: /etc/meshmq/eu-s1.crt
      MESHMQ_TLS_PEER_KEY: /etc/meshmq/eu-s1.key
    networks: [standby, wan]
    volumes: ["eu-s1:/var/lib/meshmq", "secrets:/etc/meshmq:ro"]
    ports:
      - 127.0.0.1:${STANDBY_HTTP_PORT:-8083}:8080
      - 127.0.0.1:${STANDBY_NATIVE_PORT:-5580}:5550

  us1:
    <<: *node
    environment:
      <<: *settings
      MESHMQ_SITE: us
      MESHMQ_NAME: us1
      MESHMQ_ADVERTISE: us1.region
      MESHMQ_LINK: eu1,eu2,eu3
      MESHMQ_SECRET_FILE: /etc/meshmq/us-secret
      MESHMQ_TLS_PEER_CERT: /etc/meshmq/us1.crt
      MESHMQ_TLS_PEER_KEY: /etc/meshmq/us1.key
    networks: {us: {aliases: [us1.region]}, wan: {}}
    volumes: ["us1:/var/lib/meshmq", "secrets:/etc/meshmq:ro"]
    ports:
      - 127.0.0.1:${US_HTTP_PORT:-8081}:8080
      - 127.0.0.1:${US_NATIVE_PORT:-5560}:5550

  ap1:
    <<: *node
    environment:
      <<: *settings
      MESHMQ_SITE: ap
      MESHMQ_NAME: ap1
      MESHMQ_ADVERTISE: ap1.region
      MESHMQ_LINK: eu1,eu2,eu3
      MESHMQ_SECRET_FILE: /etc/meshmq/ap-secret
      MESHMQ_TLS_PEER_CERT: /etc/meshmq/ap1.crt
      MESHMQ_TLS_PEER_KEY: /etc/meshmq/ap1.key
    networks: {ap: {aliases: [ap1.region]}, wan: {}}
    volumes: ["ap1:/var/lib/meshmq", "secrets:/etc/meshmq:ro"]
    ports:
      - 127.0.0.1:${AP_HTTP_PORT:-8082}:8080
      - 127.0.0.1:${AP_NATIVE_PORT:-5570}:5550

  queues:
    <<: *locked-down
    pull_policy: never
    entrypoint: [python, /compose/queues.py, eu1, us1, ap1]
    environment: *settings
    healthcheck: {disable: true}
    networks: [wan]
    volumes: ["secrets:/etc/meshmq:ro", "./compose:/compose:ro"]
    depends_on:
      eu1: {condition: service_healthy}
      us1: {condition: service_healthy}
      ap1: {condition: service_healthy}

  # This service does nothing. It makes `up --detach` wait until the queues have been created.
  ready:
    <<: *locked-down
    pull_policy: never
    entrypoint: ["true"]
    network_mode: none
    healthcheck: {disable: true}
    depends_on:
      queues: {condition: service_completed_successfully}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/monitoring/prometheus.yaml, --storage.tsdb.path=/prometheus]
    networks: [eu, wan]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["scraper:/etc/meshmq:ro", "./monitoring:/etc/monitoring:ro"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    networks: [eu]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./compose/grafana-source.yaml:/etc/grafana/provisioning/datasources/meshmq.yaml:ro
      - ./compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/meshmq.yaml:ro
      - ./monitoring/dashboard.json:/etc/dashboards/meshmq.json:ro

networks: {eu: {}, standby: {}, us: {}, ap: {}, wan: {internal: true}}

volumes: {secrets: {}, scraper: {}, eu1: {}, eu2: {}, eu3: {}, eu-s1: {}, us1: {}, ap1: {}}
