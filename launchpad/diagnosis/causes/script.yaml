# The training script and its files.

unused-parameters:
  title: Some parameters got no gradient, so DDP could not finish a step
  explanation: DistributedDataParallel waits for a gradient of every trainable parameter. These did not contribute to the loss.
  fix: Remove the unused layers, or freeze them (requires_grad_(False)) before wrapping the model. If they are meant to be skipped in some steps, pass find_unused_parameters=True to DistributedDataParallel (in Lightning, strategy="ddp_find_unused_parameters_true").
  restart: stop
  signatures:
    - Expected to have finished reduction in the prior iteration
    - {text: which did not receive grad for rank, pattern: 'for rank (?P<rank>\d+)'}
    - has parameters that were not used in producing
    - {text: Your training graph has changed in this iteration, fix: 'The set of parameters in use changes between steps, so do not set static_graph=True; pass find_unused_parameters=True.'}
    - {text: Expected to mark a variable ready only once, weight: hint, fix: 'A parameter got its gradient twice in one step. With activation checkpointing, pass use_reentrant=False and leave find_unused_parameters off; use no parameter outside forward().'}

model-mismatch:
  title: The ranks built different models
  explanation: DistributedDataParallel needs the same parameters, in the same order and shapes, on every rank.
  fix: Print each rank's parameter names and shapes just before wrapping the model. Look for sizes that depend on a rank's own data (a vocabulary, a number of classes), layers built from a set or at random, and nodes with different code or configuration.
  restart: stop
  whole_job: true
  explained_by: [comms-init-hang, collective-timeout]
  signatures:
    - appears not to match sizes of the same param in process 0
    - appears not to match strides of the same param in process 0
    - {text: DDP expects same model across all ranks, unless: 'has inconsistent (0|-\d+|\d{7,}) params'}

local-rank-argument:
  title: The script and the launcher disagree about the local rank argument
  explanation: torch.distributed.launch passes --local_rank up to torch 1.13 and --local-rank from 2.0. torchrun passes neither, and sets LOCAL_RANK.
  fix: Read int(os.environ["LOCAL_RANK"]) in the script, or accept both spellings with add_argument("--local-rank", "--local_rank", type=int). For a script that needs the argument, `launchpad run --pass-local-rank` passes it.
  restart: stop
  whole_job: true
  signatures:
    - {text: --local, pattern: '(?i:unrecognized arguments|arguments are required|not used by the HfArgumentParser|no such option|unknown (command line flag|option|argument)|could not consume arg|unexpected extra argument).*--local[-_]rank', weight: fatal}
    - {text: Unknown command line flag 'local, weight: fatal}
    - {text: 'Non-existent ', pattern: 'key: -*local[-_]rank'}
    - {text: 'LexerNoViableAltException: --local'}
    - {text: "KeyError: 'LOCAL_RANK'", weight: hint}
    - {text: "has no attribute 'local_rank'", pattern: Namespace, weight: hint}

corrupt-checkpoint:
  title: A checkpoint cannot be read
  explanation: The file is truncated or corrupt, which happens when a job is killed or a disk fills during a save, or when a download is interrupted.
  fix: Resume from an older checkpoint, or fetch the file again, and compare its size with the others. Save to a temporary name and rename, from one rank only; launchpad does the former automatically.
  restart: older-checkpoint
  whole_job: true
  follows: [disk-full, collective-timeout, comms-init-hang, collective-mismatch]
  signatures:
    - PytorchStreamReader failed
    - {text: 'inline_container', pattern: 'file not found: |file in archive is not in a subdirectory'}
    - The file might be corrupted
    - Invalid magic number; corrupt file
    - storage has wrong size
    - storage has wrong byte size
    - Error while deserializing header
    - {text: 'SafetensorError: ', pattern: 'Header|Metadata|InvalidOffset|incomplete metadata'}
    - Unable to load weights from pytorch checkpoint file
    - checkpoint url or path is invalid
    - {text: Error, pattern: 'EOFError|UnpicklingError(?!: Weights only)|Errno 22|BadZipFile|UnicodeDecodeError', within: 'torch.serialization\.py\W+line \d+, in (_legacy_|_)?load\b'}
    - {text: 'JSONDecodeError: ', within: in load_from_json}
    - {text: 'FileNotFoundError: ', pattern: 'checkpoint-\d+/trainer_state\.json|/\.metadata'}
    # Any file can give these.
    - {text: 'UnpicklingError: ', pattern: 'invalid load key|pickle data was truncated|stack underflow|could not find MARK', weight: hint}
    - {text: 'EOFError: Ran out of input', within: '\A(?![\s\S]*multiprocessing)', weight: hint}
    - {text: 'BadZipFile: ', weight: hint}
    - {text: 'truncated file: eof = ', weight: hint}

corrupt-file:
  title: An input file cannot be read
  explanation: The file is truncated or corrupt. It is not a checkpoint of this run, so an older checkpoint would not help.
  fix: Download or generate the file again, and compare its size or checksum with the source. Then run `launchpad resume`.
  whole_job: true
  signatures:
    # A log does not name the file, but a DataLoader worker never loads a checkpoint.
    - {text: PytorchStreamReader failed, within: &worker in _worker_loop}
    - {text: Error while deserializing header, within: *worker}
    - {text: 'UnpicklingError: ', unless: Weights only, within: *worker}

non-finite-loss:
  title: The loss or the gradients became NaN or infinite
  explanation: Training diverged, or fp16 overflowed, or a batch held bad values.
  fix: Resume from a checkpoint before the first bad step. Use bf16 in place of fp16, lower the learning rate or warm up longer, and clip gradients. If it is always the same step, inspect that batch; torch.autograd.set_detect_anomaly(True) finds the operation.
  whole_job: true
  signatures:
    - Current loss scale already at minimum
    - Minimum loss scale reached
    - 'Fatal error: gradients are overflowed'
    - returned nan values in its
    - is non-finite, so it cannot be clipped
    - Loss became infinite or NaN
    - loss become infinite or NaN
    - Training has diverged
    - matrix contains invalid numeric entries
    - {text: 'probability tensor contains either ', unless: 'Assertion'}
    - {text: 'but found invalid values', pattern: 'Expected parameter', weight: hint}
    - {text: ', stopping training', pattern: '(?i)\bis -?(nan|inf)\b', weight: fatal}
    - {text: is not finite. Previous best value, weight: fatal}
    - {text: Error, pattern: &raised '(Error|Exception):(?!.*(No such file|No module|has no attribute|is not defined|cannot import|unexpected keyword|could not convert|invalid literal))(.*(?i:(?<![\w./-])(nans?|non-?finite|not finite)(?![\w/-]|\.\w))|.*(?i:loss|grad).*(?i:\b(inf|infinite|infinity)\b))'}
    - {text: Exception, pattern: *raised}
    - {text: AssertionError, within: 'assert .*(?i:isnan|isfinite|isinf).*\n(.*[\^~]\s*\n)?\Z'}
    - {text: 'FloatingPointError: ', weight: hint}
    - {text: OVERFLOW!, pattern: 'reducing to ([0-8](\.\d+)?|[\d.]+e-\d+)\s*$', weight: warning}
    - {text: 'reducing loss scale to ', pattern: 'scale to ([0-8](\.\d+)?|[\d.]+e-\d+)\s*$', weight: warning}
    - {text: 'NaN or Inf found in input tensor', weight: warning}
    - {text: ' nan', pattern: &logged '(?i)loss[\w/.@-]{0,40}\W{1,4}(is |was |became |value:? |tensor\()?[+-]?(nan|inf)\b(?![\w-])|\b(nan|non-finite) (loss|(was )?detected|(found )?in (\w+ )?loss)', unless: &expected '(?i)(best|min|prev|lowest)\w*[ _](\w+[ _/])?loss\W+inf', weight: warning}
    - {text: '=nan', pattern: *logged, weight: warning}
    - {text: ':nan', pattern: *logged, weight: warning}
    - {text: '(nan', pattern: *logged, weight: warning}
    - {text: "'nan", pattern: *logged, weight: warning}
    - {text: ' NaN', pattern: *logged, weight: warning}
    - {text: 'NaN ', pattern: *logged, weight: warning}
    - {text: ' Nan', pattern: *logged, weight: warning}
    - {text: ' NAN', pattern: *logged, weight: warning}
    - {text: ': inf', pattern: *logged, unless: *expected, weight: warning}
    - {text: '=inf', pattern: *logged, unless: *expected, weight: warning}
    - {text: 'oss inf', pattern: *logged, unless: *expected, weight: warning}
    - {text: 'on-finite loss', weight: warning}

user-error:
  title: The script failed with an error
  explanation: ''
  fix: Fix the error shown, then resume from the last checkpoint.
  signatures:
    # Any exception that no other cause claims is one of these too.
    - {text: ': error: ', pattern: '\.py: error: |error: (unrecognized arguments|the following arguments are required|argument -)', unless: '--local[-_]rank', weight: hint}
    - {text: "can't open file ", pattern: 'python[\d.]*(\.exe)?: can', weight: hint}
    - {text: ': No module named ', pattern: 'python[\d.]*: No module', weight: hint}

unknown:
  title: The job failed, and the cause is not known
  explanation: ''
  fix: Read the log of the rank or node that failed first; errors such as ChildFailedError and "Connection closed by peer" are secondary. Under `launchpad run`, each rank's log and traceback are kept.
  signatures:
    # A symptom: this rank lost a peer, so another failed first.
    - {text: Connection closed by peer, weight: symptom}
    - {text: Connection reset by peer, pattern: 'gloo|Runtime|Dist\w+Error|NCCL|c10d|socket\.c|store|what\(\)', weight: symptom}
    - {text: Broken pipe, pattern: 'gloo|Runtime|Dist\w+Error|NCCL|c10d|socket\.c|store|what\(\)', weight: symptom}
    - {text: gloo/transport/, pattern: '(Read|Write) error|Socket (unexpectedly )?closed|writev', weight: symptom}
    - {text: NCCL communicator was aborted, weight: symptom}
    - {text: 'ailed to recv, got 0 bytes', weight: symptom}
    - {text: Connection was likely closed, weight: symptom}
    - {text: 'ncclUniqueId from', weight: symptom}
    - {text: 'Error waiting on exit barrier', weight: symptom}
    # Noise: these show that something failed, but not the cause.
    - {text: ChildFailedError, weight: noise}
    - {text: 'SignalException: ', weight: noise}
    - {text: 'ProcessRaisedException', weight: noise}
    - {text: 'ProcessExitedException', weight: noise}
    - {text: 'terminated with the following error', weight: noise}
    - {text: 'CalledProcessError: ', pattern: 'python|torchrun|deepspeed|accelerate|mpirun|srun', unless: 'ninja|gcc|nvcc|pip', weight: noise}
    - {text: 'CheckpointException ranks', weight: noise}
    - {text: 'DeadlockDetectedException', weight: noise}
    - {text: KeyboardInterrupt, pattern: 'KeyboardInterrupt:?\s*$', weight: noise}
    - {text: terminate called after throwing, weight: noise}
    - {text: we are taking the entire process down, weight: noise}
    - {text: 'Aborting process on rank ', weight: noise}
    - {text: NCCL Async Error, weight: noise}
    - {text: 'NCCL error', weight: noise}
    - {text: 'NCCL Error', weight: noise}
    - {text: nccl, pattern: '\bnccl\w+(Error|Usage|Argument): ', weight: noise}
    - {text: 'CUDA error: ', weight: noise}
    - {text: 'cuDNN error: ', weight: noise}
    - {text: 'torch.distributed.Dist', pattern: 'Dist\w*Error: ', weight: noise}
    - {text: 'Job step aborted', weight: noise}
    - {text: detected by watchdog at work, weight: noise}
    - {text: CHILD PROCESS FAILED WITH NO ERROR_FILE, weight: noise}
    - {text: 'Killing subprocess ', weight: noise}
