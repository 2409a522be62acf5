# The job was ended from outside. The format is described in docs/diagnosis.md.

preempted:
  title: The scheduler preempted the job
  explanation: The job is not at fault. Its nodes were reassigned, and it lost the work since its last checkpoint.
  fix: Unless it was requeued, submit it again to resume from the last checkpoint. If this is frequent, save more often or use a partition or priority that is not preempted.
  restart: free
  whole_job: true
  signatures:
    # Slurm
    - {text: DUE TO PREEMPTION, weight: fatal}
    - {text: PREEMPTED, pattern: '(?i:job|state|step|srun|status).*\bPREEMPTED|^\d+\S*\s.*\bPREEMPTED', weight: fatal}
    - {text: DUE TO JOB REQUEUE, weight: hint}
    - {text: this job is preempted, weight: fatal}
    - {text: 'Job has been preempted', weight: fatal}
    # Kubernetes
    - {text: PreemptionByScheduler, weight: fatal}
    - {text: EvictionByEvictionAPI, weight: fatal}
    - {text: 'Preempted by ', weight: fatal}
    - {text: Preempted in order to admit critical pod, weight: fatal}
    - {text: Preempted to accommodate a, weight: fatal}
    - {text: 'Eviction API: evicting', weight: fatal}
    # LSF, clouds and Ray
    - {text: TERM_PREEMPT, weight: fatal}
    - {text: compute.instances.preempted, weight: fatal}
    - {text: 'was preempted', pattern: '(?i)\b(job|pod|node|instance|vm|worker|task|run)\b.{0,80}was preempted'}
    - {text: 'pot instance', pattern: '(?i)spot instance.{0,40}(interrupt|terminat|reclaim)'}

time-limit:
  title: The job reached its time limit
  explanation: The scheduler terminated it when the requested time expired.
  fix: Resume from the last checkpoint, and ask for more time (--time) or let the job requeue itself. If it had stopped making progress before the limit, look for a hang.
  restart: free
  whole_job: true
  signatures:
    - {text: DUE TO TIME LIMIT, weight: fatal}
    - {text: has exceeded its time limit and its allocation, weight: fatal}
    - {text: Time limit exhausted for Job, weight: fatal}
    - {text: TIMEOUT, pattern: '(State[:=] ?|\bFailed, |^\d+\s.*\s)TIMEOUT\b(?![=:])', unless: '[:=] *TIMEOUT *[:=]|^\d+\s.*(?i:error|nccl|info)', weight: fatal}
    - {text: this job is timed-out, weight: fatal}
    - {text: was active longer than specified deadline, weight: fatal}
    - {text: was active on the node longer than the specified deadline, weight: fatal}
    - {text: 'job killed: walltime', weight: fatal}
    - {text: TERM_RUNLIMIT, weight: fatal}
    - {text: exceeded hard wallclock time, weight: fatal}

node-lost:
  title: Another node of the job was lost
  explanation: It crashed, lost its network, or its launcher was terminated. The errors on this node are secondary.
  fix: Read that node's own log and its system log (dmesg, sinfo -R, kubectl describe node), then resume from the last checkpoint, without that node if it does not come back.
  restart: free
  whole_job: true
  follows: [user-error, host-oom, gpu-oom, infiniband, port-in-use, network-interface]
  explained_by: [preempted, time-limit]
  signatures:
    # Slurm and MPI
    - {text: DUE TO NODE FAILURE, weight: fatal}
    - {text: 'Node failure on ', weight: fatal}
    - {text: NODE_FAIL, pattern: '\bNODE_FAIL\b', unless: '(?i)mail|#SBATCH', weight: fatal}
    - {text: due to node failure, weight: fatal}
    - {text: 'on failed node ', pattern: '(?i)(killing|requeue) job', weight: fatal}
    - {text: has lost communication with a remote daemon, weight: fatal}
    # Kubernetes and Ray
    - {text: NodeNotReady, weight: hint}
    - {text: NodeLost, weight: fatal}
    - {text: DeletionByTaintManager, weight: fatal}
    - {text: 'PodGC: node ', weight: fatal}
    - {text: Kubelet stopped posting node status, weight: fatal}
    - {text: in response to imminent node shutdown, weight: fatal}
    - {text: 'which was running pod ', pattern: is unresponsive, weight: fatal}
    - {text: has been marked dead because the detector}
    - {text: because its node has died}
    # torchrun's rendezvous and store, which live on the first node
    - {text: has failed to send a keep-alive heartbeat to the rendezvous, weight: hint, even_as_warning: true}
    - {text: from the rendezvous, pattern: 'since they had no heartbeat', weight: fatal}
    - {text: has failed to shutdown the rendezvous, pattern: RendezvousConnectionError, weight: warning}
    - {text: Error, pattern: 'Error: .*(?i:connection|broken pipe|recv|timed? ?out)', within: in num_nodes_waiting}
    - {text: 'Failed to check the "should dump" flag on TCPStore', weight: warning}
    # NCCL
    - {text: remote process exited or there was a network error, weight: hint}
    - {text: 'ncclRemoteError:', weight: hint}
    - {text: Connection closed by remote peer, weight: hint}

hangup:
  title: The terminal or SSH session that started the job closed
  explanation: Its processes got SIGHUP. torchrun installs its own handler for that signal, so nohup does not protect it.
  fix: Start the job with `launchpad run --detach`, or inside tmux or screen, and resume from the last checkpoint.
  restart: stop
  whole_job: true
  signatures:
    - {text: death signal, pattern: 'Received (1|Signals\.SIGHUP|SIGHUP) death signal', weight: fatal}
    - {text: closing signal SIGHUP, weight: fatal}
    - {text: 'got signal: 1', pattern: 'got signal: 1\b', weight: fatal}

killed:
  title: Something outside the job killed one of its processes
  explanation: The signal came from a user, a scheduler or another program, and not from the kernel's out-of-memory killer.
  fix: Find out who sent the signal (an administrator, scancel, kubectl delete, a clean-up script, a user-space memory killer such as earlyoom), then resume from the last checkpoint.
  follows: [user-error, host-oom, preempted, time-limit, node-lost, hangup]
  signatures:
    - {text: ' CANCELLED AT ', unless: DUE TO, weight: hint}
    - {text: death signal, pattern: 'Received (15|Signals\.SIGTERM|SIGTERM) death signal', weight: hint, even_as_warning: true}
    - {text: 'got signal: 15', weight: hint}
    - {text: TERM_OWNER, weight: fatal}
    - {text: TERM_ADMIN, weight: fatal}
