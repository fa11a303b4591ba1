# shellcheck shell=bash
# Control groups for Slurm's proctrack/cgroup, where the machine has a version 1 freezer that root may write to.
# The test bed makes one group, and in it one for each node. A node sees its own as the whole hierarchy.

FREEZER=/sys/fs/cgroup/freezer

has_freezer() { [[ -s $STATE/freezer ]]; }

create_freezer() {
    local own group
    own=$(awk -F: '$2 == "freezer" { print $3 }' /proc/self/cgroup)
    [[ -f $FREEZER$own/cgroup.procs ]] || return 0
    if group=$(mktemp -d "$FREEZER${own%/}/uphill-testbed.XXXXXX" 2>/dev/null); then echo "$group" >"$STATE/freezer"; fi
}

# spawn_in_group NODE LOG_NAME COMMAND...: like spawn. Of all hosts, only the switch sees the machine's /sys.
# shellcheck disable=SC2016
spawn_in_group() {
    local group mount="mount -t tmpfs tmpfs ${FREEZER%/*} && mkdir $FREEZER && mount -t cgroup -o freezer cgroup $FREEZER"
    group=$(<"$STATE/freezer")/$1
    on switch sh -ec 'mkdir -p "$0" && echo $$ >"$0/cgroup.procs" && exec "$@"' "$group" \
        nsenter -t "$(pid_of "$1")" "${NAMESPACES[@]}" unshare --cgroup \
        sh -ec "$mount"' && exec setsid --fork "$@"' sh "${@:3}" </dev/null >>"$STATE/log/$1.$2.log" 2>&1
}

# thaw NODE: the processes of a suspended job would not even end on KILL.
thaw() {
    has_freezer || return 0
    # shellcheck disable=SC2016
    on switch find "$(<"$STATE/freezer")/$1" -name freezer.state -exec sh -c 'echo THAWED >"$0"' {} \; 2>/dev/null || true
}

remove_groups() { [[ ! -d $1 ]] || find "$1" -depth -type d -delete; }

remove_freezer() {
    has_freezer || return 0
    wait_for "the control groups to empty" remove_groups "$(<"$STATE/freezer")"
    rm "$STATE/freezer"
}
