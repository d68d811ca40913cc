#!/bin/bash
# Checks every host, trains over ssh, then predicts. Run it again to resume.
#
#   launch-cluster.sh HOSTS_FILE PARTS RUN [TRAIN FLAGS...]
#
# Without a shared disk, set STAGE to a folder on the hosts. INTERFACE and SSH set those flags.
set -euo pipefail
if (($# < 3)); then
    echo "usage: $0 HOSTS_FILE PARTS RUN [TRAIN FLAGS...]" >&2
    exit 2
fi
parts=$2 run=$3
cluster=(--hosts "$1" ${STAGE:+--stage "$STAGE"} ${INTERFACE:+--interface "$INTERFACE"} ${SSH:+--ssh "$SSH"})
shift 3

graphshard doctor "$parts" "${cluster[@]}"
graphshard train "$parts" --out "$run" "${cluster[@]}" "$@"
graphshard predict "$run" --out "$run/predictions.parquet" --force "${cluster[@]}"
