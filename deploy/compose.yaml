# A server, two Atari actors and a learner:
#   export REPLAYSVC_TOKEN=$(openssl rand -hex 16)
#   docker compose -f deploy/compose.yaml up --build
name: replaysvc

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-environment: &environment
  REPLAYSVC_TOKEN: ${REPLAYSVC_TOKEN:?set it to a secret, such as the output of openssl rand -hex 16}

x-example: &example
  <<: *confined
  image: localhost/replaysvc-examples
  pull_policy: never
  environment:
    <<: *environment
    GRPC_DNS_RESOLVER: native  # gRPC's own resolver does not find services under Podman
  stop_grace_period: 20s  # an actor's last flush may take 10
  depends_on:
    server: {condition: service_healthy}

services:
  server:
    <<: *confined
    image: localhost/replaysvc
    build: {context: .., dockerfile: deploy/Dockerfile, target: server}
    environment:
      <<: *environment
      REPLAYSVC_HTTP: 0.0.0.0:7412
    ports:
      - 127.0.0.1:7411:7411
      - 127.0.0.1:7412:7412
    volumes:
      - data:/data
    mem_limit: 1g
    stop_grace_period: 1m
    restart: unless-stopped

  learner:
    <<: *example
    # The actors run this image too.
    build: {context: .., dockerfile: deploy/Dockerfile, target: examples}
    command: [python, learner.py, --address, "server:7411"]

  actor-0:
    <<: *example
    command: [python, actor.py, --address, "server:7411", --worker, "0"]

  actor-1:
    <<: *example
    command: [python, actor.py, --address, "server:7411", --worker, "1"]

volumes:
  data:
