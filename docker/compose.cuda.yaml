# Moves compose.yaml's server to a GPU:
#
#   docker compose --file docker/compose.yaml --file docker/compose.cuda.yaml up --build
services:
  bitsift:
    image: bitsift:cuda
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
