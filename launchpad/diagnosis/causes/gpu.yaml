# GPUs and their driver.

gpu-oom:
  title: A GPU ran out of memory
  explanation: This is GPU memory, not host RAM.
  fix: Lower the batch size or sequence length (accumulate gradients to keep the total), or use mixed precision, activation checkpointing or sharding. Check with nvidia-smi that no other process holds the GPU, and that the ranks do not all load onto GPU 0.
  signatures:
    - {text: CUDA out of memory, unless: more than 1EB}
    - 'CUDA error: out of memory'
    - 'CUDA Error: out of memory'
    - HIP out of memory
    - 'HIP error: out of memory'
    - XPU out of memory
    - NPU out of memory
    - MPS backend out of memory
    - {text: OutOfMemoryError, pattern: '(torch|cuda|cupy)\S*\.OutOfMemoryError:', unless: more than 1EB}
    - {text: out of memory, pattern: '(?i)(cuda|hip) (failure|runtime error|error|driver error).{0,60}out of memory|\[CUDA\]: out of memory|RuntimeError: \w+ out of memory'}
    - cudaErrorMemoryAllocation
    - CUDA_ERROR_OUT_OF_MEMORY
    - CUBLAS_STATUS_ALLOC_FAILED
    - CUDNN_STATUS_ALLOC_FAILED
    - CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
    - Failed to CUDA calloc
    - {text: ran out of memory in forward/backward pass, weight: warning}
    - {text: Tried to allocate, pattern: 'Tried to allocate [\d.]+ [KMG]iB'}
    - No executable batch size found, reached zero
    - {text: CUBLAS_STATUS_NOT_INITIALIZED, weight: hint}
    - {text: Unable to find a valid cuDNN algorithm to run convolution, weight: hint}

device-assert:
  title: A GPU kernel failed an assertion or accessed invalid memory
  explanation: Usually an index is out of range, such as a label beyond the number of classes or a token beyond the embedding table. Kernels run asynchronously, so the traceback may point to a later line than the faulty one.
  fix: Check the range of labels, token ids and positions against the model's sizes. Run the same batch on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to get the exact line.
  explained_by: [gpu-hardware]
  signatures:
    - {text: 'Assertion `', pattern: 'thread: \[\d+,\d+,\d+\],? Assertion', weight: fatal}
    - {text: '] Assertion ', pattern: 'thread: \[\d+,\d+,\d+\] Assertion', weight: fatal}
    - device-side assert triggered
    - cudaErrorAssert
    - {text: an illegal memory access was encountered, fix: &illegal 'A kernel read or wrote outside its memory. Run with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer to find it, and check indices, tensors of over 2**31 elements, and that compiled extensions match this torch. If it happens on one GPU only, suspect that GPU.'}
    - {text: 'CUDA error: misaligned address', fix: *illegal}
    - {text: an illegal instruction was encountered, weight: hint, fix: *illegal}
    - {text: Memory access fault by GPU node, weight: fatal, fix: *illegal}
    - {text: 'NVRM: Xid', pattern: '\): (13|31|43),', weight: hint, fix: *illegal}

gpu-hardware:
  title: A GPU or its link has a fault
  explanation: The driver reported an error that no training script can cause.
  fix: Move the job off this node and report it, with the Xid lines of `dmesg` and the output of `nvidia-smi -q`. The GPU needs a reset or a reboot, a check of its power and cooling, and replacing if it fails again.
  restart: other-node
  signatures:
    - {text: uncorrectable ECC error, weight: fatal}
    - {text: uncorrectable NVLink error, weight: fatal}
    - cudaErrorECCUncorrectable
    - CUDA_ERROR_ECC_UNCORRECTABLE
    - cudaErrorNvlinkUncorrectable
    - {text: uncorrectable double bit error, weight: fatal}
    - Invalid access of peer GPU memory over nvlink or a hardware error
    - {text: fallen off the bus, weight: fatal}
    - {text: GPU is lost, weight: fatal}
    - GPU requires reset
    - Unable to determine the device handle for
    - RmInitAdapter failed
    - infoROM is corrupted
    - {text: 'NVRM: Xid', pattern: '\): (32|38|44|48|6[1-4]|69|74|79|9[45]|109|11[09]|12[03]|140|14[3-9]|150|15[4-8]),|caused by previous Xid', unless: Nonfatal, weight: fatal}
    - {text: 'NVRM: Xid', weight: warning}
    - {text: SXid, pattern: 'SXid.*\bFatal', weight: fatal}
    - {text: 'AER: Uncorrected (Fatal)', weight: hint}
    - {text: HW Exception by GPU node, weight: fatal}
    - {text: unspecified launch failure, weight: hint}
    - {text: 'CUDA error: unknown error', weight: hint}
    - {text: 'uda failure', pattern: "Cuda failure (999 )?'unknown error", weight: hint}
    - {text: the launch timed out and was terminated, weight: hint}

driver-mismatch:
  title: The GPU driver, CUDA and torch are incompatible
  explanation: The build of torch or of an extension needs a driver, a CUDA library or a GPU architecture that this machine does not have.
  fix: Compare `nvidia-smi` with `python -c "import torch; print(torch.version.cuda, torch.cuda.get_arch_list())"`. Install the torch build that the driver and the GPU support, or update the driver. After a driver update, reboot. In a container, pass the GPUs in (--gpus all).
  restart: stop
  whole_job: true
  signatures:
    - The NVIDIA driver on your system is too old
    - CUDA driver version is insufficient for CUDA runtime version
    - cudaErrorInsufficientDriver
    - Driver/library version mismatch
    - system has unsupported display driver / cuda driver combination
    - forward compatibility was attempted on non supported HW
    - {text: 'NVRM: API mismatch', weight: fatal}
    - Found no NVIDIA driver on your system
    - {text: because it couldn't communicate with the NVIDIA driver, weight: warning}
    - CUDA driver is a stub library
    - API call is not supported in the installed CUDA driver
    - the provided PTX was compiled with an unsupported toolchain
    - no kernel image is available for execution on the device
    - device kernel image is invalid
    - {text: is not compatible with the current PyTorch installation, weight: warning}
    - {text: invalid device function, weight: hint}
    - {text: system not yet initialized, fix: 'Start nvidia-fabricmanager on this node, in exactly the version of the driver.'}
    - Torch not compiled with CUDA enabled
    - Distributed package doesn't have NCCL built in
    - mismatches the version that was used to compile
    - does not match the version torch was compiled with
    - were compiled with different CUDA
    - cuDNN version incompatibility
    - 'unsatisfied condition: cuda>='
    - {text: 'undefined symbol: ', pattern: 'undefined symbol: (nccl|cu[a-zA-Z]|__nvJitLink|nvml)'}
    - {text: cannot open shared object file, pattern: '(Import|OS)Error: lib(cuda|cudart|cudnn|cublas|cusparse|nccl|nvrtc|nvJitLink)', weight: hint}
    - {text: CUDA driver initialization failed, weight: hint}
    - {text: "'initialization error'", pattern: Cuda failure, weight: hint}
    - {text: CUDA unknown error - this may be due to an incorrectly set up environment, weight: hint}

gpu-assignment:
  title: The assignment of ranks to GPUs is invalid
  explanation: A rank requested a GPU that is not visible or not usable, or two ranks selected the same GPU.
  fix: Start no more ranks on a node than it has visible GPUs (check CUDA_VISIBLE_DEVICES and what the scheduler granted), and call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before the first collective, with the local rank and not the global one.
  restart: stop
  whole_job: true
  explained_by: [driver-mismatch, gpu-hardware]
  signatures:
    - invalid device ordinal
    - {text: cudaErrorInvalidDevice, pattern: 'cudaErrorInvalidDevice\b'}
    - {text: Duplicate GPU detected, weight: fatal}
    - {text: Multiple Ranks are using the same GPU, weight: fatal}
    - ProcessGroupNCCL is bound to device
    - 'device >= 0 && device < num_gpus'
    - 'AssertionError: Invalid device id'
    - Invalid device argument
    - {text: 'Invalid rank requested : ', weight: hint}
    - {text: ', invalid usage, NCCL version 2.', weight: hint}
    - {text: but torch.cuda.device_count() is, pattern: 'device_count\(\) is [1-9]'}
    - {text: 'But your machine only has: '}
    - {text: busy or unavailable, pattern: 'CUDA-capable device', fix: 'Another process holds the GPU in exclusive mode, or two ranks selected the same GPU. Check `nvidia-smi`, and give each rank its own GPU.'}
    - {text: No CUDA GPUs are available, weight: hint}
    - {text: no CUDA-capable device is detected, weight: hint}
    - {text: 'is only supported with GPUs, no GPUs found', weight: hint}
    - {text: No supported gpu backend found, weight: hint}
    - {text: Error, pattern: '(?i)Error: .*(\b(cuda|gpus?) (is |are )?(not |un)available|no attribute ._cuda_setDevice|requested gpu|support bf16/gpu|only be used on CUDA devices)', weight: hint}
    - {text: but torch.cuda.is_available() is False, weight: hint}
    - {text: Expected all tensors to be on the same device, pattern: 'cuda:\d+.*cuda:\d+', weight: hint}
