#!/usr/bin/env bash
# Serves made-up weights on the GPU, on loopback, and runs a load test against them. It fails if a
# request does, or if the server does not then stop cleanly.
#
# Usage: serve_under_load.sh BITSIFT MODEL [LOADTEST_OPTION...]
set -euo pipefail
program=$1
log=$(mktemp)

"$program" serve "$2" --device cuda --random-weights --quantize int4g128 --context 512 \
  --grpc 127.0.0.1:0 --http off --log-level warning 2>"$log" &
server=$!
trap 'kill -KILL "$server" 2>/dev/null || true; cat "$log"; rm "$log"' EXIT

until address=$(grep --only-matching --perl-regexp 'listening on \K\S+' "$log"); do
  kill -0 "$server"
  sleep 0.1
done
"$program" loadtest --server "$address" "${@:3}"
kill -TERM "$server"
wait "$server"
