# docker compose -f deploy/compose.yaml up --build
name: convserve

x-replica: &replica
  build:
    context: ..
    target: cpu
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  cpus: 1
  mem_limit: 1g
  stop_grace_period: 20s
  restart: unless-stopped
  environment:
    CONVSERVE_STORE: /models
    CONVSERVE_API_KEYS:  # forwarded only if it is set
  volumes:
    - ${MODELS:-../model_store}:/models:ro

services:
  replica-1: *replica
  replica-2: *replica
  balancer:
    image: haproxy:3.2-alpine
    read_only: true
    restart: unless-stopped
    ports:
      - "${PUBLISH:-127.0.0.1:8000}:8000"
    environment:
      BIND: ":8000"
      REPLICA_1: replica-1:8000
      REPLICA_2: replica-2:8000
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    depends_on:
      replica-1: {condition: service_healthy}
      replica-2: {condition: service_healthy}
