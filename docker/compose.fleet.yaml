# A whole fleet on one machine, to try it out. Its Temporal is the development server.
#   export BUCKET_SECRET=$(openssl rand -hex 16)
#   docker compose -f docker/compose.fleet.yaml up                  # --profile gpu adds a classic worker
name: trtcache-fleet

x-keys: &keys
  AWS_ACCESS_KEY_ID: trtcache
  AWS_SECRET_ACCESS_KEY: ${BUCKET_SECRET:?choose one, such as the output of openssl rand -hex 16}

x-node: &node
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://bucket:8333
    AWS_DEFAULT_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    TRTCACHE_BUCKET: s3://trtcache/engines
    TRTCACHE_TEMPORAL: temporal:7233
    TRTCACHE_MAX_SIZE: 50GB
  depends_on:
    make-bucket: {condition: service_completed_successfully}
    temporal: {condition: service_started}
  init: true
  stop_grace_period: 30s
  restart: unless-stopped

services:
  api:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, args: {TENSORRT: none}}
    command: [serve, --allow-anonymous]  # the port is published on loopback alone
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["api:/cache"]

  worker:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [worker]
    deploy: {replicas: 2}

  gpu-worker:
    <<: *node
    profiles: [gpu]
    build: {context: .., dockerfile: docker/gpu.Dockerfile}
    command: [worker, --no-calibrate]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  bucket:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -s3
      - -dir=/data
      - -ip=bucket
      - -master.telemetry=false
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false  # the image's entrypoint would claim each volume's gigabyte at once
    environment: *keys
    volumes: ["bucket:/data"]
    restart: unless-stopped

  make-bucket:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, -c]
    command:
      - >-
        until echo s3.bucket.list | weed shell -master=bucket:9333 | grep -q trtcache;
        do echo s3.bucket.create -name trtcache | weed shell -master=bucket:9333; sleep 1; done
    depends_on: [bucket]

  temporal:
    image: temporalio/temporal:1.7.0
    command: [server, start-dev, --headless, --ip=0.0.0.0, --db-filename=/home/temporal/temporal.db]
    volumes: ["temporal:/home/temporal"]
    restart: unless-stopped

volumes:
  api:
  bucket:
  temporal:
