# shellcheck shell=bash
# Apptainer from conda-forge, as Debian 12 has none. It runs no daemon: `exec` puts it at the end of PATH.

APPTAINER_PREFIX=${TESTBED_APPTAINER:-/opt/uphill-testbed/apptainer}

apptainer_packages() { echo tzdata; } # it binds /etc/localtime

apptainer_install() {
    [[ ! -x $APPTAINER_PREFIX/bin/apptainer ]] || return 0
    local conda
    conda=$(command -v micromamba mamba conda | head -1) || true
    [[ -n $conda ]] || die "installing Apptainer needs micromamba, mamba or conda"
    "$conda" create --yes --quiet --prefix "$APPTAINER_PREFIX" --channel conda-forge apptainer
}

apptainer_configure() {
    [[ -x $APPTAINER_PREFIX/bin/apptainer ]] || die "missing Apptainer; run 'cluster install apptainer'"
}

apptainer_environment() { echo "PATH=$PATH:$APPTAINER_PREFIX/bin"; }
