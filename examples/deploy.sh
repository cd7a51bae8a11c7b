#!/usr/bin/env bash
# A whole consortium on one machine. docs/deployment.md explains each step.
#
#   examples/deploy.sh DIR [FIRST_PORT]
#
# Each organisation has one folder in DIR, and only public files are copied between folders.
# It takes 12 ports on 127.0.0.1, and needs Linux, bash 5, openssl 3, curl, jq, pgrep and setsid.
set -Eeuo pipefail

fail() { echo "FAILED: $*" >&2; exit 1; }
step() { printf '\n[%3d s] %s\n' "$SECONDS" "$*"; }

[[ $# == [12] && $1 != -* && ${2:-1} =~ ^[1-9][0-9]*$ ]] || fail "usage: $0 DIR [FIRST_PORT]"
for tool in flf flwr openssl curl jq pgrep setsid; do
    command -v "$tool" >/dev/null || fail "$tool is not on PATH"
done
app=$(dirname "$(realpath "$0")")/flower-app
mkdir -p "$1" && cd "$1"
[[ -z $(ls -A) ]] || fail "$1 is not empty"
mkdir logs

validators=(validator-{0..3})
services=(registry time witness "${validators[@]}")
clients=(client-{0..2})
declare -A port pid
may_end=
next=${2:-18400}
for name in "${services[@]}" hub superlink "${clients[@]}"; do port[$name]=$((next++)); done

# Flower reports to nobody, installs nothing, and knows no hub but ours.
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 FLWR_TRACING_ENABLED=0
export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
export FLWR_SUPERGRID_API_URL=http://127.0.0.1:${port[hub]} no_proxy=127.0.0.1

# ---- Processes

# as FOLDER COMMAND...: what that organisation does on its own machine.
as() { (cd "$1" && FLWR_HOME=$PWD/flwr "${@:2}"); }

# start NAME FOLDER COMMAND...: in its own process group, so that its children end with it.
start() {
    : >"logs/$1.log"
    (cd "$2" && FLWR_HOME=$PWD/flwr exec setsid "${@:3}") >>"logs/$1.log" 2>&1 </dev/null &
    pid[$1]=$!
}

# stop SIGNAL NAME: keeps its log as NAME.old.log.
stop() {
    kill "-$1" "${pid[$2]}"
    wait "${pid[$2]}" 2>/dev/null || true
    kill -KILL -- "-${pid[$2]}" 2>/dev/null || true
    unset "pid[$2]"
    mv "logs/$2.log" "logs/$2.old.log"
}

finish() {
    local status=$? leader leaders=()
    trap '' INT TERM HUP PIPE
    set +e
    trap - ERR
    for leader in "${pid[@]}"; do
        # The SuperLink puts its child in a group of its own.
        mapfile -t -O "${#leaders[@]}" leaders < <(echo "$leader" && pgrep -P "$leader")
    done
    {
        for leader in "${leaders[@]}"; do kill -KILL -- "$leader" "-$leader"; done
        wait
        for leader in "${leaders[@]}"; do
            while pgrep -g "$leader" -r R,S,D,T; do sleep 0.1; done
        done
    } >/dev/null 2>&1
    ((status == 0)) || echo "The logs are in $PWD/logs" >&2
    exit "$status"
}
trap finish EXIT
trap 'fail "interrupted"' INT TERM HUP
trap '((BASH_SUBSHELL)) || fail "at lines $LINENO ${BASH_LINENO[*]}"' ERR

# await WHAT COMMAND...: gives up at once if one of our processes has died.
await() {
    local deadline=$((SECONDS + 120)) name
    until "${@:2}" >logs/await.log 2>&1; do
        for name in "${!pid[@]}"; do
            [[ $name == "$may_end" ]] || kill -0 "${pid[$name]}" 2>/dev/null ||
                fail "$name ended: $(tail "logs/$name.log")"
        done
        ((SECONDS < deadline)) || fail "gave up waiting for $1: $(tail logs/await.log)"
        sleep 0.3
    done
}
says() { grep -q "$2" "logs/$1.log"; }
get() { curl -fsS --max-time 10 --cacert ca/ca.crt "https://127.0.0.1:${port[$1]}/$2"; }
now_us() { echo "${EPOCHREALTIME//[.,]/}"; }
role_of() { echo "${1%-[0-9]}"; }

# ---- The consortium

# The organisation makes its TLS key; the CA sees only the request.
certify() {
    as "$1" openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
        -subj "/CN=$1" -keyout tls.key -out tls.csr
    cp "$1/tls.csr" "ca/$1.csr"
    as ca openssl x509 -req -in "$1.csr" -CA ca.crt -CAkey ca.key -days 30 -extfile server.ext \
        -out "$1.crt"
    cp "ca/$1.crt" "$1/tls.crt"
} 2>>logs/openssl.log

configure() {
    local service
    cp ca/ca.crt "$1/"
    {
        echo 'ca_file = "ca.crt"'
        [[ $1 != client-* ]] || echo "clients = [\"$1\"]"
        echo '[services]'
        for service in "${services[@]}"; do
            echo "$service = \"https://127.0.0.1:${port[$service]}\""
        done
        if [[ " ${services[*]} " == *" $1 "* ]]; then
            printf '%s\n' '[serve]' 'tls_cert = "tls.crt"' 'tls_key = "tls.key"'
        fi
    } >"$1/flf.toml"
}

serve() { start "$1" "$1" flf serve "$(role_of "$1")" .; }

supernode() {
    start "$1" "$1" flower-supernode --superlink "127.0.0.1:${port[superlink]}" \
        --root-certificates ca.crt --port "${port[$1]}" --trusted-entities approved.yaml \
        --node-config "flf-federation='$PWD/$1' flf-client='$1' partition-id=${1#client-}"
}

step "1. Make a CA, and a key in each organisation's own folder"
mkdir ca
as ca openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 30 \
    -subj "/CN=Consortium CA" -addext keyUsage=critical,keyCertSign \
    -keyout ca.key -out ca.crt 2>>logs/openssl.log
printf '%s\n' subjectAltName=IP:127.0.0.1 extendedKeyUsage=serverAuth >ca/server.ext

flf keys new authority --role authority
configure authority
mkdir authority/requests
members=("${services[@]}" server "${clients[@]}" auditor)
for name in "${members[@]}"; do
    flf keys new "$name" --role "$(role_of "$name")" --party "$name" \
        --trust authority/trust.pub --out "authority/requests/$name.request" >>logs/keys.log
    configure "$name"
done
for name in "${services[@]}" server; do certify "$name"; done

step "2. Start 7 trust processes with TLS"
for name in "${services[@]}"; do serve "$name"; done
await "the registry" says registry '^ready'

step "3. Enrol everyone, and sign the policy"
requests=("${members[@]/#/requests/}")
as authority flf keys enroll . "${requests[@]/%/.request}"
as authority flf policy .
for name in "${services[@]}"; do await "$name to hold a valid key" get "$name" health; done

step "4. Build the app; each client's operator approves that bundle"
as server flwr build --app "$app"
mv server/*.fab server/app.fab
as server flf bundle check app.fab
mkdir server/approvals
for name in "${clients[@]}"; do
    cp server/app.fab "$name/"
    # A real operator reads it first: python -m zipfile -e app.fab review
    as "$name" flf bundle approve app.fab --trusted approved.yaml --out approval.json
    cp "$name/approval.json" "server/approvals/$name.json"
done

step "5. Start a SuperLink and 3 SuperNodes, and train"
start hub server flf bundle serve app.fab "$PWD"/server/approvals/*.json --port "${port[hub]}"
start superlink server env "FLF_FEDERATION=$PWD/server" flower-superlink \
    --port "${port[superlink]}" \
    --ssl-certfile tls.crt --ssl-keyfile tls.key --ssl-ca-certfile ca.crt
mkdir -p server/flwr
cat >server/flwr/config.toml <<EOF
[superlink.consortium]
address = "127.0.0.1:${port[superlink]}"
root-certificates = "$PWD/server/ca.crt"
EOF
await "the hub" says hub '^ready'
await "the SuperLink" as server flwr list consortium
for name in "${clients[@]}"; do supernode "$name"; done

touch server/pause-after-{1,2}
start run server env PYTHONUNBUFFERED=1 flwr run @example/linear==1.0.0 consortium --stream
await "round 1" says run 'after round 1'
await "round 1 to be final" as client-0 flf check .

step "6. Within round 2: kill a validator, and kill and restart the witness"
five_receipts() { get witness metrics | grep '^flf_requests_total.*"commit".*"ok".* 5.0$'; }
# Freezing the process that launches client-2's app keeps the round open.
launcher=$(pgrep -P "${pid[client-2]}")
kill -STOP "$launcher"
rm server/pause-after-1
await "two receipts in round 2" five_receipts
stop KILL validator-3
stop KILL witness
killed_us=$(now_us)
serve witness
kill -CONT "$launcher"
await "round 2" says run 'after round 2'
await "round 2 to be final" as client-0 flf check .

step "7. Before round 3: rotate a client's key, restart a SuperNode, bring the validator back"
revived_us=$(now_us)
serve validator-3
flf keys new client-0 --role client --party client-0 --out authority/requests/rotation.request
as authority flf keys rotate . requests/rotation.request
stop TERM client-1
supernode client-1
await "the new SuperNode" says client-1 'SuperNode ID'
await "validator-3" get validator-3 health
may_end=run
rm server/pause-after-2
ended() { ! kill -0 "${pid[run]}"; }
await "the run to end" ended
grep -a 'after round' logs/run.log
# `flwr run` exits 0 even when the run fails.
outcome=$(as server flwr list consortium --format json | jq -r '.runs[0].status')
[[ $outcome == finished:completed ]] || fail "the run is $outcome: $(tail -n 20 logs/run.log)"

step "8. The auditor gets each custodian's evidence"
as auditor flf fetch . --out case # the time authority keeps no evidence
as server flf export . --role auditor --out export
cp server/export/evidence/server.flf auditor/case/evidence/

step "9. Audit, with the auditor's own copy of the trust root; a client checks its updates"
as auditor flf audit case/evidence --trust trust.pub
as client-0 flf check .

step "10. Confirm that the faults fell in mid-run"
as auditor flf audit case/evidence --trust trust.pub --json >auditor/report.json
as auditor flf inspect case/evidence --json >auditor/contents.json
# confirm CLAIM FILE FILTER
confirm() {
    jq -e --argjson killed "$killed_us" --argjson revived "$revived_us" \
        "def records(t): [.. | objects | select(.type == t)] | unique_by(.id)[]; $3" \
        "auditor/$2.json" >/dev/null || fail "it is not true that $1"
    echo "ok: $1"
}
confirm "all 9 updates were used, and the verdict is verified" report \
    '.verdict == "verified" and .coverage.status == "completed"
     and .coverage.dispositions == {used: 9}'
confirm "round 2 has two receipts from before the witness's restart, and one from after" contents \
    '[records("receipt") | select(.round == 2) | .time_us < $killed] | sort == [false, true, true]'
confirm "3 validators finalized round 2 while the fourth was down" contents \
    '[records("vote") | select(.round == 2 and $killed < .time_us and .time_us < $revived)]
     | length == 3'
confirm "validator-3 caught up with all 3 rounds and the run's end" contents \
    '.[] | select(.header.custodian == "validator-3")
     | [.items[] | select(.body.type == "certificate").round] == [1, 2, 3, 4]'
confirm "client-0 signed rounds 1 and 2 with one key, and round 3 with another" contents \
    '[records("commitment") | select(.client == "client-0")] | sort_by(.round) | map(.key)
     | length == 3 and .[0] == .[1] and .[1] != .[2]'
for log in client-1.old client-1; do
    says "$log" 'Receiving: train' || fail "the SuperNode of logs/$log.log never trained"
done
echo "ok: client-1 trained both before and after its SuperNode's restart"

step "Done. The evidence is in $PWD/auditor/case"
