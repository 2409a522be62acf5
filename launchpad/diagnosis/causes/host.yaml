# The host's memory, disks and limits.

host-oom:
  title: The host ran out of RAM
  explanation: This is host RAM, not GPU memory, so nvidia-smi does not show it. Every rank and every dataloader worker holds its own copy of what it loads.
  fix: Give the job more RAM (--mem on Slurm, the memory limit on Kubernetes), or use less, with fewer dataloader workers, data read on demand, and no results accumulated over an epoch or an evaluation. `dmesg -T | grep -i "killed process"` or `sacct -o MaxRSS,State` confirms it.
  signatures:
    # The kernel, and user-space killers
    - {text: 'ut of memory: Kill', weight: fatal}
    - {text: invoked oom-killer, weight: fatal}
    - {text: 'oom-kill:constraint', weight: fatal}
    - {text: 'oom_reaper: reaped process', weight: fatal}
    - {text: killed by the OOM killer, weight: fatal}
    - {text: systemd-oomd killed, weight: fatal}
    # Slurm, Kubernetes, LSF, PBS and Ray
    - {text: oom-kill event, weight: fatal}
    - {text: oom_kill event, weight: fatal}
    - {text: ': Out Of Memory', pattern: 'task', weight: fatal}
    - {text: OUT_OF_ME, pattern: '(?<![A-Z_])OUT_OF_ME(MORY|\+)', weight: fatal}
    - {text: Exceeded job memory limit, weight: fatal}
    - {text: exceeded memory limit, weight: fatal}
    - {text: Exceeded step memory limit, weight: warning}
    - {text: OOMKilled, unless: '(?i)OOMKilled"?: *false', weight: fatal}
    - {text: 'The node was low on resource: memory', weight: fatal}
    - {text: TERM_MEMLIMIT, weight: fatal}
    - {text: 'job killed: ', pattern: 'job killed: v?mem', weight: fatal}
    - due to the node running low on memory
    # An allocation that was refused
    - "DefaultCPUAllocator: can't allocate memory"
    - 'DefaultCPUAllocator: not enough memory'
    - {text: MemoryError, pattern: '(?<![\w.])MemoryError(:|$)|_ArrayMemoryError:|ArrowMemoryError:'}
    - std::bad_alloc
    - '[Errno 12] Cannot allocate memory'
    - {text: Cannot allocate memory (12), pattern: unable to mmap}
    - The paging file is too small

shm-exhausted:
  title: Shared memory (/dev/shm) is full
  explanation: Dataloader workers pass their batches through it, and NCCL keeps buffers there. A container gets only 64 MB unless it asks for more.
  fix: 'Enlarge it: --shm-size=16g or --ipc=host for Docker, and on Kubernetes an emptyDir with `medium: Memory` mounted at /dev/shm. `df -h /dev/shm` shows its size. Until then, use fewer dataloader workers.'
  restart: stop
  whole_job: true
  signatures:
    - {text: Unexpected bus error encountered in worker, weight: fatal}
    - 'killed by signal: Bus error'
    - workers are out of shared memory
    - unable to write to file </torch_
    - {text: No space left on device, within: 'SemLock|_new_shared|_share_(fd|filename)'}
    - unable to allocate shared memory
    - unable to resize file </torch_
    - {text: No space left on device, pattern: '/dev/shm|</torch_|posix_fallocate|(?i:shared memory)|shm\w*\.(cc|h)'}
    - {text: failed to extend /dev/shm, weight: fatal}
    - {text: Error while creating shared memory segment, weight: fatal}
    - {text: Error while attaching to shared memory segment, weight: hint}
    - {text: 'Fatal Python error: Bus error', weight: hint}
    - {text: Caught signal 7 (Bus error, weight: hint}

too-many-open-files:
  title: A process has too many files open
  explanation: Each tensor that a dataloader worker returns holds a file descriptor for as long as it is kept, and so does each socket.
  fix: Raise the limit before the start (`ulimit -n 65536`), and copy (.clone()) what you keep from batches. torch.multiprocessing.set_sharing_strategy("file_system") avoids the descriptors. If the count still grows, a file is opened and never closed.
  restart: stop
  whole_job: true
  signatures:
    - Too many open files
    - too many open files
    - received 0 items of ancdata
    - {text: unable to open shared memory object, unless: 'No such file|Permission denied|No space', weight: hint}

disk-full:
  title: A disk or a quota is full
  explanation: A write failed, so the file being written is probably truncated.
  fix: Free space or write elsewhere, keep fewer checkpoints, and delete the partial file. Check with `df -h`, `df -i` and your quota on the output directory, on TMPDIR and on the caches in your home directory.
  restart: stop
  whole_job: true
  follows: [shm-exhausted]
  signatures:
    - {text: No space left on device, unless: '/dev/shm|</torch_|posix_fallocate|(?i:shared memory|inotify)|shm\w*\.(cc|h)'}
    - no space left on device
    - Disk quota exceeded
    - disk quota exceeded
    - PytorchStreamWriter failed writing file
    - {text: 'unexpected pos ', pattern: 'inline_container.*unexpected pos \d+ vs \d+'}
    - {text: 'kind: StorageFull'}
    - Not enough disk space
    - There is not enough space on the disk
    - database or disk is full
    - '[Errno 27] File too large'
    - {text: 'The node was low on resource: ephemeral-storage', weight: fatal}
    - {text: ephemeral local storage usage exceeds, weight: fatal}
    - {text: Usage of EmptyDir volume, pattern: exceeds the limit, weight: fatal}
    - {text: 'basic_ios::clear: iostream error', weight: hint}
    - {text: 'write(): fd ', pattern: failed with, weight: hint}

dataloader-worker-died:
  title: A dataloader worker died
  explanation: The worker process crashed or exited without a Python exception, most often inside a library that decodes data.
  fix: Run with num_workers=0 to see the error in the main process, and look for the sample that causes it. Libraries that are not fork-safe (OpenCV's threads, HDF5 handles, CUDA) must be opened inside the worker, or need multiprocessing_context="spawn".
  follows: [user-error, disk-full, gpu-oom]
  explained_by: [shm-exhausted, host-oom, too-many-open-files, hangup, time-limit, preempted]
  signatures:
    - {text: encountered in worker, pattern: 'Unexpected (segmentation fault|floating-point exception)', weight: fatal}
    - {text: DataLoader worker (pid, pattern: 'killed by signal|exited unexpectedly', unless: 'signal: (Bus error|Killed|Terminated|Hangup|Interrupt)'}
    - {text: DataLoader worker (pid, pattern: 'signal: Killed', fix: 'SIGKILL most often comes from the kernel when host RAM runs out; `dmesg -T | grep -i "killed process"` confirms it. Then use fewer workers, or give the job more RAM.'}
    - {text: DataLoader worker (pid, pattern: 'signal: Terminated', weight: hint}
    - {text: DataLoader timed out after, fix: 'A worker is stuck or slow. Look for a slow or hung file system and for locks held across the fork, or raise the timeout of the DataLoader.'}
    - {text: Pin memory thread exited unexpectedly, weight: hint}

native-crash:
  title: A process crashed in native code
  explanation: A C, C++ or CUDA library failed, so there is no Python exception.
  fix: Find the call from the Python stack (PYTHONFAULTHANDLER=1 prints it; launchpad enables this automatically). Rebuild compiled extensions for this torch and CUDA, and look for two copies of one library (NCCL, OpenMP, cuDNN) on LD_LIBRARY_PATH.
  follows: [user-error, collective-timeout, comms-init-hang, collective-mismatch, host-oom, gpu-oom, driver-mismatch, infiniband, disk-full, too-many-open-files, network-interface, node-lost]
  explained_by: [dataloader-worker-died, shm-exhausted, device-assert, gpu-hardware]
  signatures:
    - {text: 'Fatal Python error: ', pattern: 'error: (Segmentation fault|Illegal instruction|Floating.point exception)', weight: fatal}
    - {text: 'Fatal Python error: ', unless: 'error: Bus error', weight: hint}
    - {text: 'Caught signal ', pattern: 'Caught signal (11|8|4) \(', weight: fatal}
    - {text: 'Signal: Segmentation fault (11)', weight: fatal}
    - {text: ' segfault at ', weight: fatal}
    - {text: Segmentation fault (core dumped), weight: fatal}
    - {text: SIGSEGV received at time, weight: fatal}
    - {text: '*** SIGSEGV ', weight: fatal}
    - {text: 'Windows fatal exception: ', weight: fatal}
    - {text: double free or corruption, weight: fatal}
    - {text: 'free(): ', pattern: 'free\(\): (invalid|double|corrupted)', weight: fatal}
    - {text: 'alloc(): ', pattern: 'alloc\(\): (invalid|corrupted|unaligned|unsorted|memory corr|mismatching|smallbin)', weight: fatal}
    - {text: 'munmap_chunk(): invalid pointer', weight: fatal}
    - {text: 'malloc_consolidate(): ', weight: fatal}
    - {text: corrupted size vs. prev_size, weight: fatal}
    - {text: corrupted double-linked list, weight: fatal}
    - {text: stack smashing detected, weight: fatal}
    - {text: terminate called without an active exception, weight: hint, fix: 'A C++ thread was still running when the process exited. If the script had finished, its results are valid: most often a gloo thread needed Python during its shutdown, which launchpad prevents. If not, look for an error before this line.'}
