#!/bin/sh
# SeaweedFS on one machine as a warmfs cache server: a master, a volume server and a filer.
# Usage: seaweedfs.sh DIR. Mount with --remote http://127.0.0.1:8888/warmfs.
# Each part also listens for gRPC, on its port plus 10000.
set -eu

directory=${1:?usage: seaweedfs.sh DIR}
mkdir -p "$directory"

# Small volumes, as many as fit, because SeaweedFS frees expired data a volume at a time.
exec weed server -dir="$directory" \
    -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
    -master.port="${MASTER_PORT:-9333}" -master.volumeSizeLimitMB=1024 \
    -volume.port="${VOLUME_PORT:-8080}" -volume.max=0 \
    -filer -filer.port="${FILER_PORT:-8888}" -filer.disableDirListing
