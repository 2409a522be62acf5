# For --pod-patch. RDMA pins memory, so the container runtime's memlock limit must be unlimited
# (LimitMEMLOCK=infinity in containerd's unit). Where it is not, root with IPC_LOCK can exceed
# the limit, but neither the restricted nor the baseline profile admits such a pod.
securityContext: {runAsNonRoot: false, runAsUser: 0}
containers:
  - name: main
    securityContext:
      capabilities: {add: [IPC_LOCK]}
