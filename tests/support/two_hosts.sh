#!/bin/bash
# two_hosts.sh RATE RANKS PROGRAM [ARGUMENT...]
# Runs Open MPI on two hosts that are network namespaces with their own host names. The first half
# of the ranks is on one. Their traffic crosses the interface `data`, limited to RATE (as in 1gbit)
# each way; the launcher has a link of its own. Exits with 77 if the namespaces cannot be made.
set -eu

if [[ $1 == --enter ]]; then  # what mpirun calls in place of ssh: HOST COMMAND...
  host=$2
  shift 2
  exec ip netns exec "$host" unshare --uts sh -c "hostname \"\$0\" && eval \"\$1\"" "$host" "$*"
fi

rate=$1 ranks=$2
shift 2
a=gradsync-$$-a b=gradsync-$$-b

remove_hosts() {
  for host in "$a" "$b"; do
    ip netns pids "$host" 2>/dev/null | xargs -r kill -9 2>/dev/null || true
    ip netns delete "$host" 2>/dev/null || true
  done
}
trap remove_hosts EXIT
trap 'exit 143' INT TERM

make_hosts() {
  ip netns add "$a" && ip netns add "$b" &&
    ip -n "$a" link add data type veth peer name data netns "$b" &&
    ip -n "$a" link add launcher type veth peer name launcher netns "$b" || return
  local number=1
  for host in "$a" "$b"; do
    ip -n "$host" address add "192.0.2.$number/24" dev data &&
      ip -n "$host" address add "198.51.100.$number/24" dev launcher &&
      for link in lo data launcher; do ip -n "$host" link set "$link" up; done &&
      tc -n "$host" qdisc add dev data root tbf rate "$rate" burst 256kb latency 50ms || return
    number=2
  done
  ip netns exec "$a" unshare --uts true
}
if ! problem=$(make_hosts 2>&1); then
  echo "skipped: two hosts need root, network namespaces and iproute2 ($problem)"
  exit 77
fi

# mpirun looks its agent up on the PATH, and splits the command at spaces.
PATH=$(cd "$(dirname "$0")" && pwd):$PATH
ip netns exec "$a" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$a" \
  mpirun --allow-run-as-root --oversubscribe --bind-to none -n "$ranks" \
  --host "$a:$(((ranks + 1) / 2)),$b:$((ranks / 2))" --mca plm_rsh_agent "two_hosts.sh --enter" \
  --mca if_base_do_not_resolve 1 --mca opal_if_do_not_resolve 1 --mca rtc ^hwloc \
  --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl self,vader,tcp \
  --mca btl_tcp_if_include data --mca oob_tcp_if_include launcher "$@" <&0 &
wait $!
