"""Checks InfiniBand and RoCE. Most faults raise no error: NCCL falls back to slow sockets."""

from collections import Counter

from launchpad.preflight.check_result import (
    CheckMessage,
    CheckMessages,
    report_ok,
    report_problem,
    report_skip,
)
from launchpad.preflight.facts.host import HostFacts
from launchpad.preflight.facts.rdma import Port, Rdma
from launchpad.preflight.facts.system import CAP_IPC_LOCK
from launchpad.preflight.job_requirements import JobRequirements, always_uses_backend
from launchpad.preflight.nccl_settings import NameFilter
from launchpad.units import format_size, pluralize

# NVIDIA recommends no limit, but a limit this high is never reached.
_SUFFICIENT_MEMLOCK_BYTES = 4 * 1024**3


def check_infiniband(host: HostFacts, job: JobRequirements) -> CheckMessages:
    rdma, settings = host.rdma, host.settings
    if rdma is None:
        was_queried = job.thorough or job.spans_hosts
        yield report_skip(
            "its driver did not respond" if was_queried else "the job stays on one host"
        )
        return
    if not (job.thorough or job.uses_gpus):
        yield report_skip("the job has no GPU, and gloo does not use it")
        return
    if settings.get("NCCL_NET").lower() not in ("", "ib", "socket"):
        yield report_skip(f"{settings.format_setting('NCCL_NET')} chooses a network plugin")
        return
    ports = [port for port in rdma.ports if port.link_layer in ("InfiniBand", "Ethernet")]
    disabling_variable = "NCCL_NET" if settings.get("NCCL_NET").lower() == "socket" else None
    if (
        disabling_variable := "NCCL_IB_DISABLE"
        if settings.get_integer("NCCL_IB_DISABLE")
        else disabling_variable
    ):
        active = [port for port in ports if port.state == "ACTIVE"]
        if active and job.spans_hosts:
            yield report_problem(
                f"{settings.format_setting(disabling_variable)} sends the job over sockets, "
                f"instead of {_format_ports(active)}",
                fix=settings.format_unset_fix(disabling_variable),
            )
        yield report_skip(f"{settings.format_setting(disabling_variable)} turns it off")
    elif ports:
        yield from _check_ports(host, job, rdma, ports)
    elif rdma.pci_adapter_count and not rdma.ports:
        yield _report_socket_fallback(
            host,
            job,
            f"the PCI bus has {pluralize(rdma.pci_adapter_count, 'InfiniBand adapter')}, "
            "but /sys/class/infiniband has none",
            _get_passthrough_fix(host) or "sudo modprobe -a mlx5_ib ib_uverbs",
        )
    elif set_variables := [
        name for name in ("NCCL_NET", "NCCL_IB_HCA") if _requests_devices(host, name)
    ]:
        setting = settings.format_setting(set_variables[0])
        message = f"{setting} is set, but this machine has no InfiniBand or RoCE device"
        yield _report_socket_fallback(
            host,
            job,
            message,
            _get_passthrough_fix(host) or settings.format_unset_fix(set_variables[0]),
        )
    else:
        yield report_skip("this machine has no InfiniBand or RoCE device")


def _requests_devices(host: HostFacts, name: str) -> bool:
    return host.settings.get(name)[:1] not in ("", "^")


def _report_socket_fallback(
    host: HostFacts, job: JobRequirements, message: str, fix: str
) -> CheckMessage:
    if host.settings.get("NCCL_NET").lower() != "ib":
        return report_problem(f"{message}, so NCCL would use sockets between nodes", fix=fix)
    certain = always_uses_backend(host, job, "nccl")
    return report_problem(
        f"{message}, and NCCL_NET=IB allows nothing else", fix=fix, certain=certain
    )


def _get_passthrough_fix(host: HostFacts) -> str:
    if host.system.container == "kubernetes":
        return "request the RDMA device plugin's resource (such as rdma/hca) in the pod's limits"
    if host.system.container:
        return "docker run --device=/dev/infiniband --cap-add=IPC_LOCK --ulimit memlock=-1"
    return ""


def _format_ports(ports: list[Port]) -> str:
    return ", ".join(port.name for port in ports)


def _check_ports(
    host: HostFacts, job: JobRequirements, rdma: Rdma, ports: list[Port]
) -> CheckMessages:
    hca_filter = NameFilter.parse(host.settings.get("NCCL_IB_HCA"))
    selected = [port for port in ports if hca_filter.matches(port.device, port.number)]
    active = [port for port in selected if port.state == "ACTIVE"]
    usable = [port for port in active if port.is_accessible]
    if not selected:
        message = (
            f"{host.settings.format_setting('NCCL_IB_HCA')} matches none of {_format_ports(ports)}"
        )
        yield _report_socket_fallback(host, job, message, _get_hca_fix(host, ports))
    elif not active:
        only_idle_ethernet = all(port.link_layer == "Ethernet" for port in selected)
        if only_idle_ethernet and not hca_filter.entries and not host.settings.get("NCCL_NET"):
            yield report_skip("the RoCE ports are not connected")
        else:
            states = ", ".join(f"{port.name} is {_format_state(port)}" for port in selected)
            yield _report_socket_fallback(
                host, job, f"no port is active: {states}", _get_link_fix(selected[0])
            )
    elif not usable:
        yield _report_socket_fallback(host, job, *_explain_inaccessible_devices(host, active))
    elif not rdma.verbs_device_count:
        error_text = (
            "cannot be loaded"
            if rdma.verbs_device_count is None
            else "has no driver for the devices"
        )
        fix = "sudo apt-get install libibverbs1 ibverbs-providers (or: dnf install libibverbs)"
        yield _report_socket_fallback(host, job, f"libibverbs {error_text}", fix)
    else:
        yield from _check_hca_filter(host, hca_filter, ports, usable)
        yield from _check_links(host, hca_filter, selected, usable)
        yield from _check_gid(
            host, job, [port for port in usable if port.link_layer == "Ethernet"], usable
        )
        # Many ordinary Ethernet adapters support RoCE, which matters only between nodes.
        if job.spans_hosts or any(port.link_layer == "InfiniBand" for port in usable):
            yield from _check_memlock(host)
            yield from _check_gpudirect(job, rdma)
        kinds = Counter(f"{port.link_layer} at {port.gigabits_per_s:g} Gb/s" for port in usable)
        yield report_ok(
            ", ".join(f"{pluralize(count, 'port')} of {kind}" for kind, count in kinds.items())
        )


def _format_state(port: Port) -> str:
    return f"{port.state} ({port.physical_state})"


def _get_link_fix(port: Port) -> str:
    if port.state in ("INIT", "ARMED"):
        return "start the subnet manager (sudo systemctl start opensm); `sudo sminfo` shows it"
    return f"check the cable and the switch port; `ibstat {port.device}` shows the link"


def _get_hca_fix(host: HostFacts, ports: list[Port]) -> str:
    active = ",".join(port.name for port in ports if port.state == "ACTIVE")
    return host.settings.format_unset_fix("NCCL_IB_HCA") + (
        f", or export NCCL_IB_HCA=={active}" if active else ""
    )


def _explain_inaccessible_devices(host: HostFacts, ports: list[Port]) -> tuple[str, str]:
    if files := [port.device_file for port in ports if port.device_file]:
        return f"this user may not open {files[0]}", "sudo chmod a+rw /dev/infiniband/uverbs*"
    message = f"/dev/infiniband has no device file for {_format_ports(ports)}"
    return message, _get_passthrough_fix(host) or "sudo modprobe ib_uverbs"


def _check_hca_filter(
    host: HostFacts, hca_filter: NameFilter, ports: list[Port], usable: list[Port]
) -> CheckMessages:
    if hca_filter.excludes or not hca_filter.entries:
        return
    setting = host.settings.format_setting("NCCL_IB_HCA")
    listed_names = {name for name, _ in hca_filter.entries}
    unmatched = [
        entry[0]
        for entry in hca_filter.entries
        if not any(
            hca_filter._replace(entries=(entry,)).matches(port.device, port.number)
            for port in ports
        )
    ]
    if unmatched:
        yield report_problem(
            f"in {setting}, {', '.join(unmatched)} matches none of {_format_ports(ports)}",
            fix=_get_hca_fix(host, usable),
        )
    are_names_exact = listed_names <= {port.device for port in ports}
    if are_names_exact and (
        extra_ports := [port for port in usable if port.device not in listed_names]
    ):
        yield report_problem(
            f"{setting} matches by prefix, so it also selects {_format_ports(extra_ports)}",
            fix=f"export NCCL_IB_HCA=={host.settings.get('NCCL_IB_HCA')}",
        )
    if len({port.link_layer for port in usable}) > 1:
        yield report_problem(
            f"{setting} mixes InfiniBand and RoCE ports, where NCCL needs one kind",
            fix=_get_hca_fix(host, [port for port in usable if port.link_layer == "InfiniBand"]),
        )


def _check_links(
    host: HostFacts, hca_filter: NameFilter, selected: list[Port], usable: list[Port]
) -> CheckMessages:
    named_devices = set() if hca_filter.excludes else {name for name, _ in hca_filter.entries}
    for port in selected:
        # An unused port without a cable is normal, unless it is selected by name, cabled or was in
        # use.
        is_expected_active = (
            port.device in named_devices or port.has_carried_traffic or port.state != "DOWN"
        )
        if port.state != "ACTIVE" and is_expected_active:
            yield report_problem(
                f"{port.name} is {_format_state(port)}, not ACTIVE", fix=_get_link_fix(port)
            )
        elif port.state == "ACTIVE" and port.device in named_devices and not port.is_accessible:
            message, fix = _explain_inaccessible_devices(host, [port])
            yield report_problem(message, fix=fix)
    for port in usable:
        similar_ports = [
            other
            for other in usable
            if (other.board, other.link_layer) == (port.board, port.link_layer)
        ]
        fastest_port = max(similar_ports, key=lambda other: other.gigabits_per_s)
        has_one_lane = port.link_layer == "InfiniBand" and "(1X" in port.rate
        if port.gigabits_per_s < fastest_port.gigabits_per_s or has_one_lane:
            comparison = (
                f"{fastest_port.name} at {fastest_port.rate}"
                if fastest_port.rate != port.rate
                else "a healthy link has four lanes"
            )
            yield report_problem(
                f"{port.name} runs at {port.rate}, and {comparison}; the slowest limits throughput",
                fix=f"{_get_link_fix(port)}; or leave it out: export NCCL_IB_HCA=^={port.device}",
            )


def _check_gid(
    host: HostFacts, job: JobRequirements, roce_ports: list[Port], usable: list[Port]
) -> CheckMessages:
    settings, torch = host.settings, host.python.torch
    version = torch.nccl if torch else None
    index = settings.get_integer("NCCL_IB_GID_INDEX", -1)
    selects_gid_automatically = version is not None and version >= (2, 21)
    # `show_gids` lists a port's IPv4 addresses last.
    best_gid_indices = {
        port.name: max(
            (gid_index for gid_index, kind in port.gids.items() if "v2" in kind), default=None
        )
        for port in roce_ports
    }

    def get_gid_fix(port: Port) -> str:
        if best_gid_indices[port.name] is None:
            return f"give {port.device}'s network interface an IP address; `show_gids` lists GIDs"
        if selects_gid_automatically:
            return (
                f"{settings.format_unset_fix('NCCL_IB_GID_INDEX')}: NCCL 2.21 and newer choose it"
            )
        return f"export NCCL_IB_GID_INDEX={best_gid_indices[port.name]}"

    between_nodes = job.spans_hosts
    if index < 0:
        ports_with_v2_gid = [port for port in roce_ports if best_gid_indices[port.name] is not None]
        if (
            ports_with_v2_gid
            and roce_ports == usable
            and between_nodes
            and version
            and not selects_gid_automatically
        ):
            message = (
                "NCCL before 2.21 does not choose the RoCE v2 GID, and NCCL_IB_GID_INDEX is unset"
            )
            yield report_problem(message, fix=get_gid_fix(ports_with_v2_gid[0]))
        return
    setting = settings.format_setting("NCCL_IB_GID_INDEX")
    if ports_without_gid := [port for port in roce_ports if index not in port.gids]:
        yield report_problem(
            f"{setting}, but that GID has no routable address "
            f"on {_format_ports(ports_without_gid)}",
            fix=get_gid_fix(ports_without_gid[0]),
        )
    elif v1_ports := [port for port in roce_ports if "v2" not in port.gids[index]]:
        yield report_problem(
            f"{setting} is a RoCE v1 GID on {_format_ports(v1_ports)}, "
            "which does not cross routers",
            fix=get_gid_fix(v1_ports[0]),
        )
    elif roce_ports and selects_gid_automatically:
        yield report_problem(
            f"{setting} is fixed, though GIDs can be renumbered", fix=get_gid_fix(roce_ports[0])
        )


def _check_memlock(host: HostFacts) -> CheckMessages:
    soft, hard = host.system.memlock_bytes
    if soft >= _SUFFICIENT_MEMLOCK_BYTES or host.system.has_capability(CAP_IPC_LOCK):
        return
    if hard == float("inf"):
        fix = "ulimit -l unlimited"
    elif host.system.container == "kubernetes":
        fix = "give the container securityContext: {capabilities: {add: [IPC_LOCK]}}"
    elif host.system.container:
        fix = "docker run --ulimit memlock=-1"
    else:
        fix = "add `* - memlock unlimited` to /etc/security/limits.conf, and log in again"
    yield report_problem(
        f"locked memory is limited to {format_size(soft)}, but RDMA needs it unlimited",
        fix=fix,
    )


def _check_gpudirect(job: JobRequirements, rdma: Rdma) -> CheckMessages:
    if not rdma.gpudirect and any("GeForce" not in gpu.name for gpu in job.gpus):
        yield report_problem(
            "GPUDirect RDMA is off, so traffic between nodes is copied through host memory; "
            "it needs nvidia-peermem, or the open driver on Linux 5.12 or newer",
            fix="sudo modprobe nvidia-peermem",
        )
