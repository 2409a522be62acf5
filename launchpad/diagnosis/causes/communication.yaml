# Rendezvous and communication. collective_timeouts.py classifies the timeouts of collectives.

rank-stalled:
  title: A rank stopped making progress
  explanation: The ranks that communicate with it are blocked.
  fix: Inspect the stack of that rank. Typical causes are a hung file system or dataloader, a lock, a stopped process, or long work on one rank. If a wait of this length is expected, raise --hang-timeout.

collective-timeout:
  title: Ranks timed out in a collective
  explanation: The ranks that report a timeout were waiting. The suspect is a rank that did not report, because it was busy, stuck or dead.
  fix: Find what the missing rank was doing, with `launchpad stacks` or `py-spy dump` while the job hangs. Saving, evaluation or logging on rank 0 alone must not call a collective. If one rank needs this long, for example to prepare data, do that work before the job or raise the timeout of init_process_group.
  follows: [user-error, host-oom, gpu-oom, infiniband, node-lost, shm-exhausted, disk-full, dataloader-worker-died, native-crash, network-interface]
  explained_by: [gpu-hardware, device-assert, unused-parameters, collective-mismatch]
  signatures:
    - {text: Watchdog caught collective, weight: fatal}
    - {text: Caught collective operation timeout, weight: fatal}
    - {text: milliseconds before timing out, weight: fatal}
    - {text: timed out in blocking wait, weight: fatal}
    - {text: 'Timeout at NCCL work: ', weight: fatal}
    # nccl2. Its first line is also logged by work.wait(timeout), whose exception can be caught.
    - {text: 'Operation timed out after ', pattern: '\[TC\]'}
    - NCCL operation timed out
    - {text: 'Aborting process on rank ', pattern: due to timeout, weight: fatal}
    - {text: 'Timed out waiting ', pattern: 'Timed out waiting \d+ms for (send|recv) operation'}
    - {text: Read timeout, pattern: gloo}
    - {text: failed to pass monitoredBarrier, pattern: '(?i)Ranks? (?P<rank>\d+(, \d+)*) failed to pass'}
    - {text: successfully reached monitoredBarrier}
    - timed out in monitoredBarrier after
    - {text: ncclUniqueId from, pattern: 'from \[(?P<rank>\d+)\].*(?i:timeout|timed out)'}
    - {text: Operation timed out!, pattern: 'RuntimeError|DistBackendError'}
    - {text: 'Heartbeat monitor timed out!', weight: fatal}
    - {text: watchdog got stuck for, weight: fatal}
    - {text: dump signal, pattern: '(?i)(received|observed) a.*dump signal', weight: hint}
    - {text: 'Received a global timeout from another rank', weight: hint}
    - {text: Application timeout caused pair closure, weight: hint}

collective-mismatch:
  title: The ranks called different collectives
  explanation: Every rank must call the same collectives, in the same order and with the same sizes. Here their control flow diverged.
  fix: Look for a collective behind a condition that differs by rank (`if rank == 0`, a skipped batch, metrics with different keys), and for ranks with different numbers of batches (use drop_last or Join). TORCH_DISTRIBUTED_DEBUG=DETAIL stops at the first difference.
  whole_job: true
  follows: [user-error]
  signatures:
    - Detected mismatch between collectives on ranks
    - Collectives differ in the following aspects
    - {text: Mismatched collective detected, weight: fatal}
    - {text: _MISMATCH, pattern: '(SIZE_OR_SYNTAX|COLLECTIVE_(TYPE|DTYPE))_MISMATCH'}
    - {text: op.preamble.length <= op.nbytes, weight: fatal}
    - {text: Received data size doesn't match expected size, weight: fatal}
    - {text: 'essage truncated : receiving', weight: fatal}
    - {text: collective mismatch error, weight: fatal}
    - 'Forward order differs across ranks'
    - {text: disagreement between rank0 and rank}
    - Cannot apply desired operation due to shape mismatches
    - {text: Tried to allocate more than 1EB memory, weight: hint}

comms-init-hang:
  title: The job's first collective never finished
  explanation: The rendezvous succeeded, but no data was transferred between the GPUs. This indicates a problem with the machine and not the script, most often peer-to-peer transfers that are reported as supported but do not work (PCIe ACS, an IOMMU, GeForce cards with some drivers).
  fix: Run `launchpad doctor`, which tests peer-to-peer and tries the known workarounds. To test manually, set NCCL_P2P_DISABLE=1, and across nodes NCCL_IB_DISABLE=1 or NCCL_SOCKET_IFNAME. Then check ACS (`lspci -vvv | grep ACSCtl`), the IOMMU, the driver, and the size of /dev/shm in a container.
  restart: probe-comms
  whole_job: true
  follows: [user-error, network-interface, infiniband, shm-exhausted, gpu-assignment, gpu-hardware, gpu-oom]
  signatures:
    # DDP refuses a module with no parameters, so a count of 0 is a buffer that was never filled.
    - {text: DDP expects same model across all ranks, pattern: 'has inconsistent (0|-\d+|\d{7,}) params', weight: hint}
    - {text: NCCL timeout in, pattern: NCCLUtils|ProcessGroupNCCL}
    - {text: Init COMPLETE, weight: last-words}
    - {text: ' via P2P/', weight: last-words}
    - {text: 'NCCL INFO Connected all ', weight: last-words}
    - {text: 'NCCL INFO Launch mode', weight: last-words}
    - {text: All distributed processes registered, weight: last-words}

port-in-use:
  title: The rendezvous port is in use
  explanation: Another job, or a leftover process of an earlier job, is listening on it.
  fix: Choose another port (--master-port, or --standalone on one node), or end the process that `ss -ltnp` shows on it. launchpad picks a free port for each attempt, unless the script sets its own.
  restart: new-port
  whole_job: true
  signatures:
    - {text: Address already in use, unless: ignoring the error}
    - address already in use
    - EADDRINUSE
    - Only one usage of each socket address
    - {text: The server socket has failed to listen on any local network address, unless: 'EACCES|ermission denied', weight: hint}
    - Tried to launch distributed communication on port

rendezvous-failed:
  title: The rendezvous of the ranks failed
  explanation: A node did not reach the first node's store in time, or fewer ranks arrived than were expected.
  fix: Check that every node was started, with the same --nnodes, address and port and a node rank of its own; that the address is the first node's and resolves everywhere to a reachable interface, not 127.0.1.1; and that no firewall blocks the port (`nc -z ADDRESS PORT`). If a node failed early, its own log has the reason.
  whole_job: true
  follows: [user-error, port-in-use, node-lost, network-interface, too-many-open-files, host-oom]
  signatures:
    - The client socket has timed out after
    - The client socket has failed to connect to any network address
    - {text: The client socket has failed to connect to, unless: 'errno: 9[79]', weight: warning}
    - {text: network addresses of (, pattern: cannot be retrieved, weight: warning}
    - {text: TCP client failed to connect/validate to host}
    - {text: RendezvousTimeoutError, pattern: 'RendezvousTimeoutError(:|$)', unless: 'keep-alive|shutdown'}
    - {text: RendezvousClosedError, pattern: 'RendezvousClosedError(:|$)', weight: hint}
    - {text: 'RendezvousStateError: ', weight: hint}
    - {text: The connection to the C10d store has failed, weight: hint}
    - {text: ' seconds waiting for ', pattern: 'Timed out after \d+ seconds waiting for (clients|workers)'}
    - {text: Error, pattern: '(?i)Error: .*(timed? ?out|refused|reset by peer|no route|unreachable|not known|name resolution|recv, got 0|store has failed)', unless: 'ncclUniqueId|gloo|Gloo|NCCL', within: 'rendezvous_handler|_create_c10d_store|next_rendezvous|_create_tcp_store|_store_based_barrier'}
    - Timed out initializing process group in store based barrier
    - {text: 'Waiting in store based barrier to initialize process group', weight: warning}
    - connect() timed out
    - {text: Socket Timeout, unless: 'ncclUniqueId|exit barrier', weight: hint}
    - {text: wait timeout after, unless: 'ncclUniqueId|exit barrier', weight: hint}
    - {text: 'Timeout waiting for key: ', unless: ncclUniqueId, weight: hint}
    - {text: barrier timeout after, weight: hint}
    - {text: 'Error initializing torch.distributed using ', fix: 'The script was started without a launcher, or with a setting missing. Start it with `launchpad run`, which sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.'}
    - {text: 'Initializing distributed: GLOBAL_RANK', weight: last-words}
    - {text: 'initializing ddp: GLOBAL_RANK', weight: last-words}

network-interface:
  title: The ranks use a network interface that does not work
  explanation: The interface that NCCL or gloo was configured with, or selected, does not exist on this host or has no route to the other nodes.
  fix: Pick from `ip -br addr` an interface that every node has and that reaches the others, and set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to it (lo is sufficient on one node). Look for an old value in the script, the shell's profile and /etc/nccl.conf.
  restart: stop
  whole_job: true
  signatures:
    - {text: no socket interface found, weight: fatal}
    - {text: 'NET/Socket : no interface found', weight: fatal}
    - {text: No usable listening interface found, weight: fatal}
    - {text: No interface found in the same subnet as remote address}
    - is neither AF_INET(2) nor AF_INET6
    - {text: 'Socket creation failed : Address family not supported', weight: fatal}
    - 'Unable to find address for: '
    - {text: Unable to find interface for}
    - {text: 'makeDeviceForHostname(): unsupported gloo device', weight: hint}
    - {text: 'makeDeviceForInterface(): unsupported gloo device', weight: hint}
    - {text: ss1.ss_family == ss2.ss_family}
    - {text: Unable to resolve hostname to a (local) address, weight: warning}
    - {text: Gloo connectFullMesh failed, unless: 'closed by peer|reset by peer|(?i:socket timeout|wait timeout)', weight: hint}
    - {text: Connection refused, pattern: 'gloo.*(\[127\.[\d.]+\]:\d+: Connection refused|remote=\[127\.)'}
    - {text: 'onnect', pattern: '(socket(Start|Poll)Connect|WARN (Call to c|C|Net : C)onnect).*(?i:No route to host|Network is unreachable|Connection timed out|connect to (fe80:|127\.|172\.17\.|169\.254\.|192\.168\.122\.))', unless: retrying, even_as_warning: true}
    - {text: 'onnect', pattern: '(socket(Start|Poll)Connect|WARN (Call to c|C|Net : C)onnect).*(Software caused connection abort|Connection refused|exceeded (retries|timeouts))', unless: retrying, weight: hint, even_as_warning: true}

infiniband:
  title: InfiniBand or RoCE failed
  explanation: NCCL could not set up the adapter, or a transfer over the fabric ended in an error.
  fix: Check the ports with `ibstat` and the path with `ib_write_bw` between the two nodes named, and check NCCL_IB_HCA and NCCL_IB_GID_INDEX. For status 12 (retry count exceeded) on a large fabric, raise NCCL_IB_TIMEOUT, and see whether the peer died first. NCCL_IB_DISABLE=1 falls back to sockets, which are slower.
  restart: other-node
  whole_job: true
  follows: [user-error, gpu-oom, host-oom]
  explained_by: [gpu-hardware, collective-mismatch]
  signatures:
    - {text: 'Call to ibv_', pattern: 'Call to ibv_(reg_mr|create_cq|create_qp|reg_dmabuf)\w* failed', unless: NCCL INFO, fix: 'The adapter could not lock memory. Set `ulimit -l unlimited` where the ranks start (--ulimit memlock=-1 for Docker, IPC_LOCK on Kubernetes, PropagateResourceLimitsExcept=MEMLOCK in slurm.conf). NCCL_IB_DISABLE=1 falls back to sockets, which are slower.'}
    - {text: 'Call to ibv_', pattern: 'Call to ibv_\w+(\(\))? failed', unless: 'NCCL INFO|ibv_(open_device|query_\w+|set_ece|fork_init)'}
    - {text: 'Call to ibv_', pattern: 'Call to ibv_\w+(\(\))? failed', weight: warning}
    - {text: Got completion, pattern: 'NET/IB.*Got completion|Got completion (from peer|with error)', weight: fatal}
    - {text: 'got completion with error', weight: fatal}
    - {text: IBV_WC_, pattern: 'IBV_WC_\w+_ERR'}
    - {text: async fatal event, weight: fatal}
    - {text: communicator encountered a fatal error, pattern: 'NET/IB|net_ib|ncclIb', weight: fatal}
    - {text: Got async event, weight: warning}
    - {text: Got async error event, weight: warning}
    - {text: 'NET/IB : Unable to open device', weight: warning}
    - {text: RLIMIT_MEMLOCK is, weight: warning}
    - {text: Transport retry count exceeded on}
    - {text: 'network IB not found'}
    - {text: 'NCCL WARN NET/OFI', pattern: 'completed with error|Unable to register memory'}
    - {text: 'NCCL WARN NET/OFI', pattern: failed, weight: warning}
