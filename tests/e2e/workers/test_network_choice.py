"""Which of several real interfaces the master prefers."""

import sys

import pytest


@pytest.mark.root
def test_infiniband_outranks_a_management_network_that_comes_first_but_only_if_it_answers(setup):
    """In a network namespace of its own."""
    links = """
        ip link set lo up
        for link in eth0:10.0.0.1 ib0:10.1.0.1; do
            ip link add ${link%:*} up type veth
            ip address add ${link#*:}/24 dev ${link%:*}
        done
        ip link set veth0 up; ip link set veth1 up
        exec "$@"
    """
    code = """if True:
        from sisyphus.rendezvous.addresses import *
        for reached in (["10.0.0.1", "10.1.0.1"], ["10.0.0.1"]):
            print(interface_towards(master_address(own_addresses(), [(["10.0.0.2/24", "10.1.0.2/24"], reached)])))
    """
    command = ["unshare", "--net", "sh", "-ec", links, "sh", sys.executable]
    assert setup.sis("-c", code, command=command).split() == ["ib0", "eth0"]
