"""Checks the interfaces that NCCL and gloo will select, and settings that NCCL would ignore."""

import re
from collections.abc import Iterable
lazy import difflib

from launchpad.preflight.check_result import CheckMessages, report_ok, report_problem, report_skip
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.network import Interface, Network
from launchpad.preflight.job_requirements import JobRequirements, always_uses_backend
from launchpad.preflight.nccl_settings import ENVIRONMENT, NameFilter, read_known_variables
from launchpad.units import pluralize

# The bridges of Docker and libvirt. Other bridges, and a container's veth, reach other hosts.
_HOST_LOCAL_BRIDGE = re.compile(r"docker|br-[0-9a-f]{12}|virbr")
_P2P_LEVELS = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
_BOOLEAN_VARIABLE = re.compile(
    r"NCCL_(P2P|SHM|IB|PXN|NVB|CUMEM|CUMEM_HOST|NVLS|COLLNET)_(DIS|EN)ABLE"
)


def check_network_interface(host: HostFacts, job: JobRequirements) -> CheckMessages:
    network = host.network
    if network is None:
        yield report_skip("the interfaces could not be listed")
        return
    yield from _check_nccl(host, job, network)
    yield from _check_gloo(host, job, network)
    yield report_ok(
        "with an address: "
        + _format_interfaces(interface for interface in network.interfaces if interface.addresses)
    )


def _format_interfaces(interfaces: Iterable[Interface]) -> str:
    names = [interface.name for interface in interfaces]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "") or "none"


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _is_routable(interface: Interface) -> bool:
    routable = (
        address
        for address in interface.addresses
        if not _is_loopback(address) and not address.startswith("fe80")
    )
    return interface.running and any(routable) and not _HOST_LOCAL_BRIDGE.match(interface.name)


def _get_interface_fix(host: HostFacts, network: Network, variable: str) -> str:
    routable_interface = next(filter(_is_routable, network.interfaces), None)
    fix = (
        f"export {variable}={routable_interface.name}"
        if routable_interface
        else "bring up an interface: see `ip addr`"
    )
    return (
        f"{fix}, or {host.settings.format_unset_fix(variable)}"
        if host.settings.get(variable)
        else fix
    )


def _check_nccl(host: HostFacts, job: JobRequirements, network: Network) -> CheckMessages:
    variable, settings = "NCCL_SOCKET_IFNAME", host.settings
    family = {"AF_INET": ".", "AF_INET6": ":"}.get(settings.get("NCCL_SOCKET_FAMILY"), "")
    available = [
        interface
        for interface in network.interfaces
        if any(family in address and address != "::1" for address in interface.addresses)
    ]
    # NCCL treats a value of one character as unset.
    is_set = len(settings.get(variable)) > 1
    selected: list[Interface] = []
    for text in [settings.get(variable)] if is_set else ["ib", "^docker,lo", "docker", "lo"]:
        selected = selected or [
            interface for interface in available if NameFilter.parse(text).matches(interface.name)
        ]
    running = [interface for interface in selected if interface.running]
    fix = _get_interface_fix(host, network, variable)
    if is_set and not selected:
        yield report_problem(
            f"{settings.format_setting(variable)} matches no interface with an address "
            f"({_format_interfaces(available)})",
            fix=fix,
            certain=always_uses_backend(host, job, "nccl"),
        )
    elif is_set and not running:
        yield report_problem(
            f"{settings.format_setting(variable)} matches only "
            f"{_format_interfaces(selected)}: not up",
            fix=fix,
        )
    elif job.spans_hosts and job.uses_gpus and running and not _is_routable(running[0]):
        selection_text = (
            settings.format_setting(variable) if is_set else f"with no {variable}, its default"
        )
        # Only newer versions of NCCL skip libvirt's bridge by default.
        verb = "may" if not is_set and running[0].name.startswith("virbr") else "would"
        yield report_problem(
            f"NCCL {verb} use {running[0].name} ({selection_text}), which other nodes cannot reach",
            fix=fix,
        )


def _check_gloo(host: HostFacts, job: JobRequirements, network: Network) -> CheckMessages:
    variable, settings = "GLOO_SOCKET_IFNAME", host.settings
    fix = _get_interface_fix(host, network, variable)
    available = {
        interface.name: interface for interface in network.interfaces if interface.addresses
    }
    if len(settings.get(variable)) <= 1:
        if job.spans_hosts:
            yield from _check_hostname(network, fix)
        return
    names = settings.get(variable).removesuffix(",").split(",")
    if missing := [name for name in names if name not in available]:
        is_nccl_syntax = missing[0][:1] in ("^", "=") or any(
            name.startswith(missing[0]) for name in available
        )
        yield report_problem(
            f"{settings.format_setting(variable)} names {missing[0][:60]!r}, "
            f"which is no interface with an address ({_format_interfaces(available.values())})"
            + (
                "; gloo requires exact names, without NCCL's prefixes, ^ and ="
                if is_nccl_syntax
                else ""
            ),
            fix=fix,
            certain=always_uses_backend(host, job, "gloo"),
        )
    elif job.spans_hosts and (
        unroutable_names := [name for name in names if not _is_routable(available[name])]
    ):
        yield report_problem(
            f"{settings.format_setting(variable)}: other nodes cannot reach {unroutable_names[0]}",
            fix=fix,
        )


def _check_hostname(network: Network, fix: str) -> CheckMessages:
    """Without GLOO_SOCKET_IFNAME, gloo listens on the first local address of the hostname."""
    if network.hostname_addresses is None:
        yield report_skip(f"the DNS lookup timed out for {network.hostname}")
        return
    interface_by_address = {
        address.partition("%")[0]: interface
        for interface in network.interfaces
        for address in interface.addresses
    }
    local_address = next(
        (
            address
            for address in network.hostname_addresses
            if address in interface_by_address or _is_loopback(address)
        ),
        None,
    )
    if local_address is None and network.hostname_addresses:
        resolution_text = (
            f"resolves to {network.hostname_addresses[0]}, which no interface here has"
        )
    elif local_address is None:
        resolution_text = "does not resolve"
    elif _is_loopback(local_address) or not _is_routable(
        interface_by_address[local_address]._replace(addresses=(local_address,))
    ):
        resolution_text = f"resolves to {local_address}"
    else:
        return
    interface_name = (
        interface_by_address[local_address].name
        if local_address and not _is_loopback(local_address)
        else "loopback"
    )
    yield report_problem(
        f"this host's name, {network.hostname}, {resolution_text}, "
        f"so gloo would listen on {interface_name}, where other nodes cannot reach it",
        fix=f"{fix}, or correct /etc/hosts",
    )


def check_nccl_settings(host: HostFacts, job: JobRequirements) -> CheckMessages:
    settings = host.settings
    known_variables = read_known_variables() if settings.values else []
    for name, value in settings.values.items():
        source = settings.sources[name]
        source_text = "" if source == ENVIRONMENT else f" in {source}"
        if source_text and (
            not re.fullmatch(r"\w+", name, re.ASCII) or re.search(r"^['\"\s]|\s$", value)
        ):
            yield report_problem(
                f"NCCL reads the line of {name[:80]!a}{source_text} literally, with any quotes, "
                "spaces, `export`, byte-order mark or Windows line ending",
                fix="write plain NAME=value lines, with Unix line endings",
            )
        elif name not in known_variables:
            if suggestion := _suggest_variable(name, known_variables):
                yield report_problem(
                    f"nothing reads {name}{source_text}", fix=f"did you mean {suggestion}?"
                )
        elif _BOOLEAN_VARIABLE.fullmatch(name) and value and not re.match(r"\s*[-+]?[0-9]", value):
            yield report_problem(
                f"NCCL reads numbers only, so {settings.format_setting(name)} does not turn it on",
                fix=f"set {name} to 1 or 0",
            )
        elif name == "NCCL_P2P_LEVEL" and value not in _P2P_LEVELS and not value[:1].isdigit():
            yield report_problem(
                f"NCCL ignores {settings.format_setting(name)}",
                fix="use one of LOC, NVL, PIX, PXB, PHB and SYS, in capitals",
            )
    count = sum(name in known_variables for name in settings.values)
    yield report_ok(f"{pluralize(count, 'setting')}, well formed" if count else "none is set")


def _suggest_variable(name: str, known_variables: list[str]) -> str | None:
    """Plugins and newer versions define their own variables, so match only likely typos."""
    upper = re.sub("^N[CL]{2,4}_", "NCCL_", name.upper())
    if upper.endswith(("_ENABLE", "_DISABLE")):
        opposite = upper.rpartition("_")[0] + ("_ENABLE" if "_DISABLE" in upper else "_DISABLE")
        if opposite in known_variables:
            return opposite
    letters = sorted(upper.replace("_", ""))
    reordered = [other for other in known_variables if sorted(other.replace("_", "")) == letters]
    # Strip the common prefix, which would make any two short names look similar.
    stems = {other.removeprefix("NCCL_"): other for other in known_variables}
    close_matches = difflib.get_close_matches(
        upper.removeprefix("NCCL_")[:100], stems, 1, cutoff=0.87
    )
    return next(iter(reordered + [stems[stem] for stem in close_matches]), None)
