# shellcheck shell=bash
# Whose programs the hosts run. Those of bookworm are the machine's own. Those of trixie lie in a folder, and take the
# place of /usr, /etc and /var in a mount namespace, so that the checkout and its Python stay where they are.

SYSTEM=${TESTBED_SYSTEM:-bookworm}
TRIXIE_ROOT=${TESTBED_TRIXIE:-/opt/uphill-testbed/trixie}

is_trixie() { [[ $SYSTEM == trixie ]]; }

# shellcheck disable=SC2016 # apt's own notation
debian_mirror() {
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Identifier: Packages' | sed -n 1p
}

create_trixie() {
    [[ ! -d $TRIXIE_ROOT ]] || return 0
    local draft=$TRIXIE_ROOT.draft
    install_packages mmdebstrap debian-archive-keyring python3
    [[ -n $(debian_mirror) ]] || apt-get update -q
    rm -rf --one-file-system "$draft"
    mkdir -p "$draft"
    # Recorded, so that a later apt-get inside has the machine's proxy and the like too.
    mmdebstrap --quiet --variant=apt --dpkgopt=force-unsafe-io --aptopt="$(apt-config dump Acquire | grep -E 'Proxy|Check-')" \
        --include=ca-certificates,netbase,git,libbz2-1.0,libexpat1,libffi8,libnsl2,libreadline8t64,libsqlite3-0 \
        trixie "$draft" "$(debian_mirror)"
    # The tests' packages are built for the machine's Python.
    cp --archive --parents /etc/hosts /usr/bin/python3* /usr/lib/python3.* /etc/python3* "$draft"
    mv "$draft" "$TRIXIE_ROOT"
}

# enter_system ARGUMENT...: starts `cluster` anew among the chosen system's programs, unless it is there.
enter_system() {
    if ! is_trixie || [[ /usr -ef $TRIXIE_ROOT/usr ]]; then return; fi
    [[ -d $TRIXIE_ROOT ]] || die "missing $TRIXIE_ROOT; run 'TESTBED_SYSTEM=trixie cluster install'"
    # shellcheck disable=SC2016
    exec unshare --mount sh -ec '
        mount --bind /usr/local "$0/usr/local"
        for folder in etc var usr; do mount --rbind "$0/$folder" /$folder; done
        exec "$@"' "$TRIXIE_ROOT" "$HERE/cluster" "$@"
}

# Lets every user of the hosts reach the folders in TESTBED_PUBLIC, such as a Python in root's home. A closed folder
# above them is covered by an open one that holds nothing else. The machine's own permissions stay as they are.
open_public_folders() {
    local folders folder closed stage=$STATE/public
    IFS=: read -ra folders <<<"${TESTBED_PUBLIC:-}"
    declare -A covered=()
    for folder in "${folders[@]}"; do
        closed=$(first_closed_above "$folder")
        [[ -n $closed ]] || continue
        [[ $STATE/ != "$closed"/* ]] || die "TESTBED_DIR lies in $closed, which other users cannot enter"
        covered[$closed]=yes
        (umask 022 && mkdir -p "$stage$folder")
        on switch mount --rbind "$folder" "$stage$folder"
    done
    for closed in "${!covered[@]}"; do on switch mount --rbind "$stage$closed" "$closed"; done
}

first_closed_above() {
    local folder=$1 closed=
    while folder=${folder%/*} && [[ -n $folder ]]; do
        (($(stat -c 0%a "$folder") & 1)) || closed=$folder
    done
    echo "$closed"
}
