# What vLLM's failures look like. docs/signatures.md explains each key.
#
# On one line, the first signature that matches wins, so the particular ones stand before the general.
# Across lines, the best rank wins, and within a rank the earliest line.
# Write a pattern for the kind of error. Bound every gap (`.{0,80}`), and allow for the quotes and
# backticks that a paste loses (`.?`). An example of several lines is a small log.
signatures:

  # Alarming and harmless

  - name: harmless
    category: none
    pattern:
      - '^Failed to import (Triton kernels|from vllm\._\w+)|^Error retrieving .{0,300}retrying'
      - 'OOM detected, falling back|^Failed to advance FSM|^Unable to register cu\w+ factory'
      - '^(Search for|For debugging consider|Compile with|Exception ignored|frame #)|kernel errors might be'
      - '^(raise|assert(?! num_cache_lines)|return|except|if|with|logger\.\w+\()\W'
      - 'NCCL INFO (?!.{0,600}NCCL WARN)|UCX +ERROR +inotify_add_watch|cannot be preloaded .{0,80}ignored'
      - '^Cannot use FA version|^Error retrieving safetensors|Will ignore error and continue|^Ignored error while'
      - 'Skipping tactic|^\[[\w -]{1,40} Runner\] Failed to|^\[TensorRT-LLM\]\[|^\d{1,3} +0x[0-9a-f]{6,16} '
      - 'Ignoring this choice|select_algorithm\.py:\d+\] |^Error ignored in|LMCache (DEBUG|INFO|WARNING): |\|CCL_(INFO|WARN)\|'
      - '^(W (tensorflow|external)/|\[W:onnxruntime)'
    explanation: vLLM goes on after these, or they only quote source code.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/utils/import_utils.py
    examples:
      - "ERROR 01-02 03:04:05 [config.py:29] Failed to import Triton kernels. Error: No module named 'triton_kernels.x'"
      - 'raise ValueError("No available memory for the cache blocks. "'
      - "node:7:7 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file"
      - "[FP4 gemm Runner] Failed to initialize cutlass FP4 gemm. Error: Error Internal"
      - "OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 8. Ignoring this choice."

  - name: refused-by-the-engine
    category: none
    pattern: &exception '^(\w+\.){0,8}\w*(Error|gaierror|Exception|Failed|Failure|Unsupported|Timeout)(: |\(|:?$)'
    context:
      - 'Invocation of \w+ method failed|Failed to compile grammar|pre-processing request|in usage stats|usage_lib\.py|:add_lora\b'
      - ':(load_plugins_by_group|__del__)\b|resource_tracker\.py:main$'
      - '(NVLink|XGMI) detection failed|Error saving model info|Failed to collect processor kwargs|Encountered invalid token id'
      - 'NIXL transfer failure|Error in (replay|publisher thread)|:_report_(usage|continuous_usage)'
      - was found but failed to import
      - '(tool_parsers?|reasoning|parser)/\w+\.py:(extract_|parse)|_parser\.py:(extract_|parse)'
    explanation: The engine refused one request, or one side job failed.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/core.py
    examples:
      - |
        (EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] Invocation of add_lora method failed
        (EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] ValueError: LoRA rank 64 is greater than max_lora_rank 16.
      - |
        File "/app/vllm/plugins/__init__.py", line 9, in load_plugins_by_group
        ModuleNotFoundError: No module named 'old_plugin'
      - |
        WARNING 01-02 03:04:05 [import_utils.py:9] Module foo was found but failed to import
        ImportError: libfoo.so.1: cannot open shared object file

  # The KV cache

  - name: context-does-not-fit
    category: kv_cache
    pattern:
      - To serve at least one request with the model
      - larger than the (available KV cache memory|maximum number of tokens that can be stored)
    numbers:
      - 'estimated maximum model length is (?P<length>\d+)'
      - 'can be stored in KV cache \((?P<length>\d+)\)'
      - '(?P<needed_gib>\d+\.?\d*) GiB KV cache is needed.{0,80}memory \((?P<available_gib>\d+\.?\d*) GiB'
    explanation: The KV cache cannot hold one request of the full context length.
    advice: Give vLLM more memory or more cards, or lower --max-model-len.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/core/kv_cache_planning.py
    examples:
      - "ValueError: To serve at least one request with the model's max seq len (8192), (0.35 GiB KV cache is needed, which is larger than the available KV cache memory (0.09 GiB)."

  - name: too-few-mamba-blocks
    category: kv_cache
    pattern: exceeds available Mamba cache blocks
    numbers: ['Mamba cache blocks \((?P<sequences>\d+)\)']
    remedies: [fewer-sequences]
    explanation: Each sequence needs a Mamba cache block, and there are fewer blocks than --max-num-seqs.
    advice: Lower --max-num-seqs to the number of blocks.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/compilation.py
    examples: ["ValueError: max_num_seqs (128) exceeds available Mamba cache blocks (57)."]

  - name: too-few-mamba-states
    category: kv_cache
    pattern: '^assert num_cache_lines >= batch'
    remedies: [fewer-sequences]
    explanation: The largest graph has more sequences than the Mamba cache has states.
    advice: Lower --max-num-seqs.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/layers/mamba/ops/causal_conv1d.py
    examples: ["assert num_cache_lines >= batch"]

  - name: no-room-for-cache
    category: kv_cache
    pattern:
      - No available memory for the cache blocks|Cannot auto-fit max_model_len
      - The worker already uses .{0,80}more than the
    remedies: [more-memory, fewer-sequences, no-graphs]
    explanation: The weights and the warm-up leave no memory for the KV cache.
    advice: Raise --gpu-memory-utilization, use more cards, or serve a smaller or quantized model.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/core/kv_cache_planning.py
    examples: ["ValueError: No available memory for the cache blocks."]

  # A device that others use

  - name: memory-taken
    category: device_busy
    pattern:
      - Free memory on device .{0,60}on startup is less than
      - Free memory on device .{0,60}on startup( is)?( less)?$
      - 'ValueError: Free memory on device'
      - Available memory on node .{0,60}on startup is less than
      - CUDA-capable device\(s\) is/are busy or unavailable|all CUDA-capable devices are busy
    passing: true
    explanation: Another process holds the memory that vLLM was told to use.
    advice: Stop the other process, or lower --gpu-memory-utilization to share the card.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/worker/utils.py
    examples:
      - "ValueError: Free memory on device cuda:0 (9.1/79.2 GiB) on startup is less than desired GPU memory utilization (0.9, 71.3 GiB)."

  - name: memory-moved-while-profiling
    category: device_busy
    pattern: Error in memory profiling
    passing: true
    explanation: Another process freed device memory while vLLM was measuring it.
    advice: Start the servers that share a card one after another.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/worker/gpu_worker.py
    examples: ["AssertionError: Error in memory profiling. Initial free memory 20.1 GiB, current free memory 31.0 GiB."]

  # The host

  - name: shared-memory-full
    category: host_resources
    pattern:
      - Insufficient space in /dev/shm|Error while (creating|attaching to) shared memory segment
      - '/dev/shm.{0,120}No space left|No space left.{0,120}/dev/shm|failed to extend /dev/shm'
      - 'unable to (write to|open|allocate) shared memory|insufficient shared memory \(shm\)'
      - 'Bus error|Caught signal 7 |(exit code:? |'': )-7\b'
    signals: [7]
    explanation: /dev/shm is too small, or full.
    advice: Enlarge it (Docker's --ipc=host or --shm-size), or delete what dead servers left there.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/distributed/device_communicators/shm_broadcast.py
    examples:
      - "RuntimeError: Insufficient space in /dev/shm: 160 MiB required, 64 MiB free"
      - "Fatal Python error: Bus error"

  - name: shared-memory-unbacked
    category: host_resources
    pattern: '\[Errno (14|28)\]'
    context: shared_offload|shared_memory|shm_
    explanation: /dev/shm has no room for vLLM's files.
    advice: >-
      Delete the vllm_offload_*.mmap files that a crashed engine left in /dev/shm, or recreate the pod.
      If there are none, enlarge /dev/shm.
    source: https://github.com/vllm-project/vllm/issues/54002
    examples:
      - |
        File "/app/vllm/v1/kv_offload/cpu/shared_offload_region.py", line 9, in __init__
        OSError: [Errno 14] Bad address

  - name: disk-full
    category: host_resources
    pattern: No space left on device|Disk quota exceeded|Not enough free disk space|database or disk is full
    explanation: A disk is full.
    advice: Free space, or move HF_HOME and VLLM_CACHE_ROOT to a larger volume.
    source: https://github.com/llm-d/llm-d/issues/857
    examples: ["OSError: [Errno 28] No space left on device"]

  - name: limit-reached
    category: host_resources
    pattern:
      - Too many open files|can.t start new thread|[Tt]hread creation failed|pthread_create failed
      - 'BlockingIOError: \[Errno 11\]|fork: (retry: )?Resource temporarily unavailable'
    explanation: vLLM reached the limit on open files or on threads.
    advice: Raise it (ulimit -n and -u; LimitNOFILE and TasksMax in a unit; Docker's --ulimit and --pids-limit).
    source: https://github.com/pytorch/pytorch/issues/137695
    examples: ["OSError: [Errno 24] Too many open files", "RuntimeError: can't start new thread"]

  - name: host-out-of-memory
    category: host_resources
    pattern:
      - '^MemoryError|Cannot allocate memory|DefaultCPUAllocator: (can.t allocate|not enough) memory|std::bad_alloc'
      - '[Oo]ut of memory: Killed process|OOMKilled|(?<!\(1\) the process was )killed by the OOM killer|oom-kill|node running low on memory|killed due to memory pressure'
      - UR_RESULT_ERROR_OUT_OF_HOST_MEMORY|Available memory on node .{0,60}on kv cache allocation
    explanation: The host, or its container, ran out of RAM.
    advice: Raise the memory limit, or lower the CPU offload and the CPU's KV cache.
    source: https://github.com/pytorch/pytorch/blob/main/c10/core/impl/alloc_cpu.cpp
    examples:
      - "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes."
      - "Memory cgroup out of memory: Killed process 4242 (VLLM::EngineCor)"

  - name: user-without-a-name
    category: host_resources
    pattern: 'getpwuid\(\): uid not found|No username set in the environment'
    explanation: vLLM runs under a user id that /etc/passwd does not list, and PyTorch needs a name for its cache.
    advice: Set USER, and point HOME at a writable folder.
    source: https://github.com/IBM/ado/pull/1261
    examples: ["KeyError: 'getpwuid(): uid not found: 4242'"]

  - name: cannot-write
    category: host_resources
    pattern: '\[Errno (13\] Permission denied|30\] Read-only file system)'
    rank: broad
    explanation: vLLM may not use a file or folder that it needs.
    advice: Give its user access, or point HOME, HF_HOME and VLLM_CACHE_ROOT at a writable folder.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/envs.py
    examples: ["PermissionError: [Errno 13] Permission denied: '/.cache'"]

  # Device memory

  - name: weights-do-not-fit
    category: out_of_memory
    pattern: Failed to load model - not enough GPU memory|Failed to create .{0,40}weights.{0,20}out of memory
    only-these: true
    explanation: &weights The model's weights do not fit on the card.
    advice: &weights-advice Use more cards (--tensor-parallel-size), a quantized model, or --cpu-offload-gb.
    source: https://github.com/vllm-project/vllm/blob/v0.20.0/vllm/v1/worker/gpu_model_runner.py
    examples: ["ERROR 01-02 03:04:05 [gpu_model_runner.py:9] Failed to load model - not enough GPU memory."]

  - name: out-of-memory-while-loading
    category: out_of_memory
    pattern: &out-of-memory
      - (CUDA|HIP|XPU|NPU|[Cc]uda|hip)( runtime| driver)?( [Ee]rror:?| failure)? (\d+ )?.?out of memory|torch\.(cuda\.)?OutOfMemoryError
      - UR_RESULT_ERROR_OUT_OF_(RESOURCES|DEVICE_MEMORY)|ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY|HSA_STATUS_ERROR_OUT_OF_RESOURCES
      - (CU|HIP)(BLAS|DNN|SOLVER)_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|cudaErrorMemoryAllocation
      - 'Failed to CUDA (calloc|malloc)|\[(CUDA|HIP)\]: .{0,20}out of memory|\.(cu|cuh|cpp):\d+ .out of memory'
      - 'torch_call_dispatcher\( ?.aten::(new_)?(empty|zeros).{0,200}API call failed'
      - 'NVML_SUCCESS == r INTERNAL ASSERT FAILED.{0,120}CachingAllocator|RuntimeError: RESOURCE_EXHAUSTED: .{0,200}([Aa]llocat|memory)'
    context: ':(create_weights|load_weights|initialize_model)\b'
    only-these: true
    explanation: *weights
    advice: *weights-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/layers/linear.py
    examples:
      - |
        File "/app/vllm/model_executor/layers/linear.py", line 9, in create_weights
        torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB.

  - name: out-of-memory-in-sampler
    category: out_of_memory
    pattern: out of memory occurred when warming up
    numbers: ['with (?P<batch>\d+) dummy requests']
    remedies: [fewer-sequences]
    explanation: &sampler-memory The sampler ran out of device memory with a full batch.
    advice: &sampler-advice Lower --max-num-seqs.
    source: https://github.com/vllm-project/vllm/issues/14452
    examples: ["RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests."]

  - name: out-of-memory-in-warm-up
    category: out_of_memory
    pattern: *out-of-memory
    context: _dummy_(sampler|pooler)_run
    remedies: [fewer-sequences]
    explanation: *sampler-memory
    advice: *sampler-advice
    source: https://github.com/vllm-project/vllm/issues/14452
    examples:
      - |
        File "/app/vllm/v1/worker/gpu_model_runner.py", line 9, in _dummy_sampler_run
        torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 594.00 MiB.

  - name: device-out-of-memory
    category: out_of_memory
    pattern: *out-of-memory
    explanation: An allocation on the device failed.
    advice: Leave more room beside the KV cache, or run fewer sequences at once.
    source: https://github.com/pytorch/pytorch/blob/main/c10/cuda/CUDACachingAllocator.cpp
    examples:
      - "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB."
      - "RuntimeError: CUDA error: out of memory"
      - "init.cc:9 NCCL WARN Cuda failure 2 'out of memory'"
      - 'RuntimeError: torch_call_dispatcher("aten::empty", "", stack.data(), 0) API call failed at ops.h, line 9'
      - "RuntimeError: UR backend failed. UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"

  # The installation

  - name: wrong-cuda-library
    category: install
    pattern: unsupported display driver / cuda driver combination|forward compatibility was attempted
    explanation: vLLM has loaded a CUDA library that does not belong to the host's driver, such as an image's older compatibility library.
    advice: Put the host's driver first, as in LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/lib/x86_64-linux-gnu, and take any cuda/compat folder out.
    source: https://github.com/vllm-project/vllm/issues/33447
    examples: ["RuntimeError: Error 803: system has unsupported display driver / cuda driver combination"]

  - name: driver-was-updated
    category: install
    pattern: Driver/library version mismatch
    explanation: The driver's libraries were updated, and its kernel module is still the old one.
    advice: Reboot.
    source: https://docs.nvidia.com/deploy/nvml-api/group__nvmlDeviceEnums.html
    examples: ["Failed to initialize NVML: Driver/library version mismatch"]

  - name: mixed-cublas
    category: install
    pattern: CUBLAS_STATUS_INVALID_VALUE when calling .?cublas(Gemm|Sgemm|Lt)
    context: '^(?!.*(fatal error|:(run_busy_loop|step\w*)\b)).'
    rank: broad
    explanation: cuBLAS refused an ordinary matrix product. Usually LD_LIBRARY_PATH has mixed the system's cuBLAS with PyTorch's.
    advice: Unset LD_LIBRARY_PATH, or take the system's CUDA folders out of it.
    source: https://github.com/vllm-project/vllm/issues/35608
    examples: ["RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling `cublasGemmEx( handle)`"]

  - name: no-build-tools
    category: install
    pattern:
      - 'Failed to find C compiler|InvalidCxxCompiler|fatal error: (Python|stdlib|stdio)\.h: No such file'
      - '/ld: cannot find -l(cuda|cudart|ze_loader|python)'
    remedies: [eager]
    explanation: Triton and torch.compile build small programs, and a compiler, a header or a library for that is missing.
    advice: Install gcc, g++ and Python's headers (on Debian or Ubuntu, build-essential and python3-dev).
    source: https://github.com/sgl-project/sglang/issues/18644
    examples: ["main.c:5:10: fatal error: Python.h: No such file or directory", "RuntimeError: Failed to find C compiler."]

  - name: driver-too-old
    category: install
    pattern:
      - driver on your system is too old|CUDA driver version is insufficient|PTX was compiled with an unsupported toolchain
      - API call is not supported in the installed CUDA driver
    explanation: The NVIDIA driver does not suit this build of vLLM.
    advice: Upgrade the driver and reboot, or install a vLLM built for an older CUDA.
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
    examples: ["RuntimeError: The NVIDIA driver on your system is too old (found version 12020)."]

  - name: fabric-manager-not-ready
    category: install
    pattern: system not yet initialized
    passing: true
    explanation: CUDA is waiting for NVIDIA's Fabric Manager.
    advice: Start nvidia-fabricmanager, in the same version as the driver.
    source: https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
    examples: ["RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"]

  - name: no-device
    category: install
    pattern:
      - Failed to infer device type|No (CUDA|HIP|XPU) (GPUs|devices) are available|Found no NVIDIA driver
      - no (CUDA|ROCm)-capable device is detected|Torch not compiled with \w+ enabled|Device string must not be empty
      - 'NVMLError_(DriverNotLoaded|LibraryNotFound)|CUDA (driver initialization failed|unknown error)'
      - No device of requested type available|Unexpected error from (cuda|hip)GetDeviceCount|doesn.t support querying the available free memory
    explanation: &no-device vLLM finds no device that its build can use.
    advice: &no-device-advice Check the driver, the container's access to the cards, and that this build of vLLM is for them.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/device.py
    examples: ["RuntimeError: Failed to infer device type, please set the environment variable `VLLM_LOGGING_LEVEL=DEBUG`"]

  - name: no-xpu-device
    category: install
    pattern: XPU device count is zero
    word: device count is zero
    explanation: *no-device
    advice: Load oneAPI's environment (source /opt/intel/oneapi/setvars.sh) before vLLM starts. Also pass /dev/dri to the container, and join the render group.
    source: https://github.com/vllm-project/vllm/issues/47578
    examples: ["/app/torch/xpu/__init__.py:60: UserWarning: XPU device count is zero!"]

  - name: no-attention-kernel-for-this-arc
    category: install
    pattern: Only XE\S{0,12} cutlass kernel is supported
    remedies: [triton-attention]
    explanation: This build's attention kernels are for other Intel cards.
    advice: Use --attention-backend TRITON_ATTN.
    source: https://github.com/vllm-project/vllm/issues/37828
    examples: ["RuntimeError: Only XE2 cutlass kernel is supported currently."]

  - name: not-built-for-this-card
    category: install
    pattern:
      - 'no kernel image is available|(CUDA|HIP) error: invalid (device function|kernel file)|hipErrorNoBinaryForGpu'
      - 'device kernel image is invalid|Illegal instruction( \(core|$)|(exit code:? |'': )-4\b'
      - Kernel is incompatible with all devices|No kernel named \S{1,300} was found
    signals: [4]
    explanation: This build of vLLM or PyTorch has no code for this processor.
    advice: Install a build that supports it.
    source: https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
    examples: ["RuntimeError: CUDA error: no kernel image is available for execution on the device"]

  - name: mismatched-libraries
    category: install
    pattern:
      - 'undefined symbol: |cannot open shared object file|version .?(GLIBC|GLIBCXX|CXXABI)_[\d.]+.? not found'
      - '_OpNamespace.? .{1,30} obj|._\w{0,20}C.? object has no attribute|operator \w+::\w+ does not exist|binary incompatibility'
      - flashinfer-\S+ version .{0,40}does not match|is already used by a Transformers config
      - '(^AttributeError: |failed with error .)module .(torch|triton|transformers|flashinfer|aiter|numpy)[\w.]{0,60}. has no attribute'
      - has no attribute .?all_special_tokens_extended
    rank: broad
    explanation: vLLM, PyTorch and their libraries were not built for each other.
    advice: Reinstall vLLM in a fresh environment, and let it choose its own PyTorch.
    source: https://github.com/vllm-project/vllm/issues/13608
    examples:
      - "ImportError: /app/vllm/_C.abi3.so: undefined symbol: _ZN3c104cuda9SetDeviceEi"
      - "AttributeError: module 'triton.language' has no attribute 'foo'"

  - name: resume-hook-failed
    category: install
    pattern: "^ModuleNotFoundError: No module named .guarded_vllm_resume"
    explanation: vLLM could not load the guard's hook for resuming streams, or died in the hook's trial.
    advice: A script that starts vLLM must pass PYTHONPATH on, and vLLM's user must be able to read the guard's files.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/entrypoints/serve/middleware/register.py
    examples: ["ModuleNotFoundError: No module named 'guarded_vllm_resume'"]

  - name: deepgemm-missing
    category: install
    pattern: DeepGEMM backend is not available
    names: [no-deepgemm]
    explanation: vLLM chose DeepGEMM's kernels, and DeepGEMM is missing or too old.
    advice: Turn DeepGEMM off, or install the version that this vLLM asks for.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/utils/deep_gemm.py
    examples: ["RuntimeError: DeepGEMM backend is not available or outdated."]

  - name: missing-package
    category: install
    pattern:
      - '^(\w+\.){0,3}(ModuleNotFoundError|ImportError|PackageNotFoundError): '
      - 'failed with error .(No module named|cannot import name)|^RuntimeError: NIXL is not available'
      - '^(Runtime|Assertion)Error: .{0,200}(is not installed|[Pp]lease install )'
    rank: broad
    explanation: A Python package that vLLM needs is missing, or is of the wrong version.
    advice: Install it in vLLM's environment; `pip check` lists the conflicts.
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
    examples: ["ModuleNotFoundError: No module named 'vllm._C'"]

  # The model

  - name: remote-code-needed
    category: model
    pattern: (argument|option|setting|pass) .?trust_remote_code=True|contains custom code which must be executed
    explanation: The model brings code of its own, which vLLM does not run unless told to.
    advice: Read that code, and add --trust-remote-code if you trust it. The guard never adds it.
    source: https://github.com/huggingface/transformers/blob/main/src/transformers/dynamic_module_utils.py
    examples: ["Please pass the argument `trust_remote_code=True` to allow custom code to be run."]

  - name: model-gated
    category: model
    pattern:
      - GatedRepoError|(access|is) (a )?gated repo|Access to model \S+ is restricted|Invalid (user token|credentials in)
      - '40[13] Client Error.{0,40}for url|Client error .40[13] .{0,30}for url|HTTPError: .{0,60}40[13] (Forbidden|Unauthorized)'
    explanation: The model hub refused access to this model.
    advice: Accept the model's licence on the hub, and set HF_TOKEN.
    source: https://github.com/huggingface/huggingface_hub/blob/main/src/huggingface_hub/errors.py
    examples: ["OSError: You are trying to access a gated repo."]

  - name: hub-unreachable
    category: model
    pattern:
      - 'couldn.t connect to .?http|HTTPS?ConnectionPool\(host=.(huggingface|hf-mirror|cdn-lfs|cas-|\w*\.?modelscope)'
      - (429|50[0234]).{0,60}for url.{0,4}https://(huggingface|hf-mirror)|CAS service error
    passing: true
    remedies: &from-cache [cached-model]
    explanation: &hub The model hub could not be reached.
    advice: &hub-advice Check the network and any proxy, or download the model beforehand and set HF_HUB_OFFLINE=1.
    source: https://github.com/huggingface/transformers/blob/main/src/transformers/utils/hub.py
    examples:
      - "OSError: We couldn't connect to 'https://huggingface.co' to load the files, and couldn't find them in the cached files."

  - name: download-failed
    category: model
    pattern: '^[\w.]*(Connect(ion)?(Error|Timeout)|ReadTimeout|ChunkedEncodingError|ProtocolError|ProxyError|SSLError)\b'
    context: huggingface_hub|modelscope|httpx|httpcore|urllib3
    passing: true
    remedies: *from-cache
    explanation: *hub
    advice: *hub-advice
    source: https://github.com/huggingface/huggingface_hub/blob/main/src/huggingface_hub/file_download.py
    examples:
      - |
        File "/app/huggingface_hub/file_download.py", line 9, in http_get
        httpx.ConnectError: [Errno -3] Temporary failure in name resolution

  - name: harmony-vocabulary-missing
    category: model
    pattern: 'HarmonyError: .{0,40}(download|load).{0,20}vocab'
    passing: true
    explanation: The vocabulary of gpt-oss is downloaded apart from the model, and that failed.
    advice: Check the network, or download the tiktoken files beforehand and set TIKTOKEN_ENCODINGS_BASE to their folder.
    source: https://github.com/vllm-project/vllm/issues/22525
    examples: ["openai_harmony.HarmonyError: error downloading or loading vocab file"]

  - name: model-not-found
    category: model
    pattern:
      - Invalid repository ID or local directory|(Repository|Revision)NotFoundError|404 Client Error.{0,40}for url.{0,4}https://(huggingface|hf-mirror)|HFValidationError|Repo id must
      - is not a local folder and is not a valid model|Cannot find any model weights|Could not detect config format
      - Can.t load (the configuration of|(tokenizer|(image )?processor|feature extractor) for)
      - does not appear to have a file named|outgoing traffic has been disabled
    explanation: There is no model at that path or under that name.
    advice: Check the name or the path, and in a container that the folder is mounted.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/transformers_utils/config.py
    examples: ["ValueError: Invalid repository ID or local directory specified: '/models/typo'."]

  - name: model-not-supported
    category: model
    pattern:
      - Model architectures? .{1,200}(are not supported|is not supported|was supported in vLLM until|failed to be inspected)
      - No model architectures are specified|does not recognize this architecture|Unrecognized (model in|configuration class)
      - is not compatible with vLLM|has no vLLM implementation|Cannot find model module|Unknown quantization method
      - GGUF model with architecture .{1,60} is not supported|does not support BitsAndBytes quantization
      - Invalid type of HuggingFace (processor|config)|Tokenizer class \w+ does not exist|No tokenizer file found in
    explanation: This version of vLLM or Transformers cannot load this kind of model.
    advice: Check that config.json is the model's own, and upgrade vLLM if the model is newer.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/models/registry.py
    examples: ["Value error, Model architectures ['FooForCausalLM'] are not supported for now."]

  - name: draft-does-not-suit
    category: model
    pattern: '^(Assertion|Runtime|Key|Value)Error\b(?!.*(CUDA|HIP|memory))'
    context: '(eagle\w*|_mtp|medusa|speculator|dflash\w*)\.py:load_weights\b'
    explanation: The draft model's weights do not fit the draft architecture that vLLM built.
    advice: In --speculative-config, give the draft's own method (eagle3 is not eagle), and a draft that was made for this model.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/speculative.py
    examples:
      - |
        File "/app/vllm/model_executor/models/llama_eagle.py", line 9, in load_weights
        RuntimeError: The size of tensor a (6144) must match the size of tensor b (4096)

  - name: bad-checkpoint
    category: model
    pattern:
      - weights were not initialized from checkpoint|There is no module or parameter named|SafetensorError
      - Error while deserializing header|Weight files referenced in index but missing
      - PytorchStreamReader failed|is not a valid JSON file|Value error, Expecting (value|property name)
      - 'KeyError: .(model\.|layers\.\d|language_model\.|visual\.)|Cannot find the config file for'
    explanation: &checkpoint The model's files are damaged, incomplete, or not what this version of vLLM expects.
    advice: &checkpoint-advice Download them again. If they are whole, this quantization or layout needs another vLLM version.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/model_loader/default_loader.py
    examples: ["safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer"]

  - name: weights-of-another-shape
    category: model
    pattern: Attempted to load weight
    rank: broad
    explanation: A weight has another shape than the architecture that vLLM built from config.json expects.
    advice: Check that config.json, the quantization and any draft model belong to these weights, and that this vLLM supports them.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/model_loader/weight_utils.py
    examples: ["AssertionError: Attempted to load weight (torch.Size([8])) into parameter (torch.Size([4]))"]

  # The arguments

  - name: flag-takes-json
    category: config
    pattern: 'error: argument --\S+: .{0,200}cannot be converted to <function loads'
    explanation: This flag takes JSON, and older versions of vLLM took key=value.
    advice: Give the value as JSON, as in --limit-mm-per-prompt '{"image":2}'.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/engine/arg_utils.py
    examples: ["vllm serve: error: argument --hf-overrides: Value a=1 cannot be converted to <function loads at 0x7f00>."]

  - name: wrong-variable
    category: config
    pattern: *exception
    context: 'vllm/envs\.py:\S+$'
    explanation: &variable vLLM cannot read the value of one of its environment variables.
    advice: &variable-advice Give it a value that vLLM takes, or unset it. Compose passes an unset ${NAME} on as empty. `guarded-vllm doctor` names the variable.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/envs.py
    examples:
      - |
        File "/app/vllm/envs.py", line 9, in <lambda>
        ValueError: invalid literal for int() with base 10: ''

  - name: wrong-choice-in-variable
    category: config
    pattern: 'ValueError: Invalid value .{0,100} (for|in) VLLM_'
    explanation: *variable
    advice: *variable-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/envs.py
    examples: ["ValueError: Invalid value 'x' for VLLM_WORKER_MULTIPROC_METHOD. Valid options: ['spawn', 'fork']."]

  - name: unknown-parser
    category: config
    pattern: '[Ii]nvalid (tool call|reasoning) parser|Reasoning parser .{1,80} not found'
    explanation: vLLM has no tool-call or reasoning parser of that name.
    advice: Choose one of the names that the message lists, or give the plugin that has yours.
    source: https://github.com/vllm-project/vllm/blob/main/docs/features/tool_calling.md
    examples: ["KeyError: 'invalid tool call parser: foo (chose from { hermes,mistral })'"]

  - name: host-is-not-local
    category: config
    pattern: '\[Errno 99\] Cannot assign requested address'
    explanation: vLLM was told to listen on an address that this machine, or this container, does not have.
    advice: Give --host one of its own addresses, or 0.0.0.0 for all of them.
    source: https://man7.org/linux/man-pages/man2/bind.2.html
    examples: ["OSError: [Errno 99] Cannot assign requested address"]

  - name: wrong-flag
    category: config
    pattern: '^(vllm( serve)?|\w+\.py): error: |error: unrecognized arguments: |should (be )?provided? .{0,20}positional argument'
    explanation: vLLM refused a flag or its value.
    advice: Correct it. `guarded-vllm doctor` names the flags that this version has removed.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/utils/argparse_utils.py
    examples: ["vllm: error: unrecognized arguments: --swap-space 4"]

  - name: port-in-use
    category: config
    pattern: '[Aa]ddress already in use|EADDRINUSE'
    passing: true
    explanation: Another process holds a port that vLLM needs.
    advice: Stop that process, or choose another --port.
    source: https://github.com/vllm-project/vllm/issues/39015
    examples: ["OSError: [Errno 98] Address already in use"]

  - name: forked-after-device-use
    category: config
    pattern: Cannot re-initialize \w+ in forked subprocess
    explanation: Something used the device before vLLM forked its workers.
    advice: Set VLLM_WORKER_MULTIPROC_METHOD=spawn.
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
    examples: ["RuntimeError: Cannot re-initialize CUDA in forked subprocess."]

  - name: context-too-long
    category: config
    pattern: is greater than the derived max_model_len
    explanation: --max-model-len is more than the model supports.
    advice: Lower --max-model-len, or leave it out.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/model.py
    examples: ["Value error, User-specified max_model_len (99999) is greater than the derived max_model_len (n_positions=1024)"]

  - name: wrong-parallelism
    category: config
    pattern:
      - must be divisible by (tensor|pipeline|tp|dcp)|larger than the number of available GPUs|invalid device ordinal
      - number of required \w+ exceeds|is not divisible by (\d+$|weight quantization|tensor|tp)|local rank \d+ is out of bounds
      - Pipeline parallelism is not supported|size is not aligned with the quantized weight shape|Duplicate GPU detected
      - Current node has no \w+ available|Cannot provide a placement group|World size \(\d+\) is larger|is not divisible by (tile_|min_thread)
    explanation: The parallel sizes do not suit this model or the visible cards.
    advice: Choose sizes that divide the model's heads and layers, within the number of visible cards.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/parallel.py
    examples: ["Value error, Total number of attention heads (9) must be divisible by tensor parallel size (2)."]

  - name: no-bfloat16
    category: config
    pattern: Bfloat16 is only supported on GPUs with compute capability
    remedies: [float16]
    explanation: This card cannot compute in bfloat16.
    advice: Use --dtype float16.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/platforms/cuda.py
    examples: ["ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0."]

  - name: no-fp8-in-triton
    category: config
    pattern: type fp8\w* not supported in this architecture
    remedies: [marlin-experts, default-kv-dtype]
    explanation: A Triton kernel computes in FP8, which cards older than capability 8.9 lack.
    advice: For an MoE model use --moe-backend marlin. Otherwise use --kv-cache-dtype auto, or a checkpoint that is not in FP8.
    source: https://github.com/vllm-project/vllm/issues/54318
    examples: ['ValueError("type fp8e4nv not supported in this architecture.")']

  - name: triton-lacks-shared-memory
    category: compile
    pattern: 'out of resource: shared memory'
    remedies: [default-kv-dtype, no-compile]
    only-these: true
    explanation: A Triton kernel was tuned for a card with more shared memory than this one has.
    advice: Use --kv-cache-dtype auto, another --attention-backend or --moe-backend, or a newer vLLM.
    source: https://github.com/vllm-project/vllm/issues/46721
    examples: ["triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 102400, Hardware limit: 101376."]

  - name: batch-too-small
    category: config
    pattern: 'must be <= max_num_batched_tokens|is larger than max_num_batched_tokens|max_num_batched_tokens \(\d+\) must be greater'
    numbers:
      - '\((?P<tokens>\d+)\) (?:must be <=|is larger than) max_num_batched_tokens'
      - 'greater than or equal to max_num_seqs \((?P<tokens>\d+)\)'
    remedies: [larger-batches]
    explanation: One image, cache block or step has more tokens than a batch may have.
    advice: Raise --max-num-batched-tokens above the other number in the message.
    source: https://github.com/vllm-project/vllm/issues/34445
    examples: ["ValueError: max_tokens_per_mm_item (2496) is larger than max_num_batched_tokens (2048)."]

  - name: no-pinned-memory
    category: config
    pattern: UVA is not available
    remedies: [pinned-memory-in-wsl]
    explanation: The model runner needs pinned host memory, which vLLM does not use under WSL2 unless told to.
    advice: Set VLLM_WSL2_ENABLE_PIN_MEMORY=1.
    source: https://github.com/vllm-project/vllm/issues/47292
    examples: ["RuntimeError: UVA is not available"]

  - name: no-kernel-for-this-checkpoint
    category: config
    pattern:
      - supports? the deployment configuration|Failed to find a kernel that can implement|is not supported for the current GPU
      - '^KeyError: .{0,4}PlatformEnum\.|No \w{0,20} ?(MoE|linear|GEMM|scaled.mm) (backend|kernel)s? (is |was )?(found|available)'
    explanation: vLLM has no kernel for this checkpoint's quantization on this card.
    advice: Serve a checkpoint in BF16 or in another quantization, such as GPTQ or AWQ, or upgrade vLLM.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/kernels/linear/__init__.py
    examples: ["KeyError: <PlatformEnum.XPU: 4>", "ValueError: Failed to find a kernel that can implement the WNA16 linear layer."]

  - name: no-attention-backend
    category: config
    pattern: Selected backend .{1,80} is not valid|No valid attention backend found|Sinks are only supported in|does not support fp8 kv.?cache
    remedies: [default-kv-dtype]
    explanation: No attention backend suits this card, this model and this KV cache together.
    advice: Leave out --attention-backend, --kv-cache-dtype and --block-size. If it still fails, this model needs a newer card or a newer vLLM.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/platforms/cuda.py
    examples: ["ValueError: No valid attention backend found for cuda with AttentionSelectorConfig(head_size=576)."]

  - name: setting-unsupported-here
    category: config
    pattern:
      - is not supported for quantization method|does not support (float16|.?--runner)
      - Quantization method specified in the model config|max_num_batched_tokens \(\d+\) is smaller
      - '--enable-\S+ requires --|supplied chat template .{0,300}(path-like|exist)'
      - VLLM_USE_V1=1 is not supported|VLLM_PORT .{0,80}(appears to be a URI|must be a valid integer)
      - Cannot assign requested address
      - KV cache specs to one unified type|No common block size for|page size (of the layer )?is not divisible by the maximum
      - Intel Arc A770 have bfloat16 accuracy known issue
    explanation: A setting does not suit this card, this model or another setting.
    advice: &refused-advice Change or leave out the flag that asks for what the message refuses. If no flag does, this model needs another card or another vLLM.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/vllm.py
    examples:
      - "ValueError: torch.float32 is not supported for quantization method awq."

  # Graph capture

  - name: graph-mode-unsupported
    category: graph_capture
    pattern: 'Error: CUDAGraphMode\.\w+ is not supported with'
    explanation: The attention backend cannot be captured in this graph mode.
    advice: Use piecewise graphs, or another attention backend.
    source: https://github.com/vllm-project/vllm/pull/23200
    examples: ["ValueError: CUDAGraphMode.FULL is not supported with FooMetadataBuilder backend"]

  - name: capture-failed
    category: graph_capture
    pattern:
      - when stream is capturing|previous error during capture|(cuda|hip)ErrorStreamCapture|during CUDA graph capture
      - dependency created on uncaptured work|legacy stream depend on a capturing|capturing stream has unjoined work
      - not permitted on an event last recorded in a capturing|CUDA graph capturing detected at an inappropriate time
      - a node within the graph|(recording|recorded) to a command graph|with the SYCL Graph|captures_underway|CUDAGraph\.cpp.{0,40}ASSERT
      - associated with a command graph|(queue|graph) (which is|in) (the )?recording|use_count > 0 INTERNAL ASSERT|Offset increment outside graph capture
      - Input addresses for cudagraphs are different|CUDA graphs must be captured on a non-default|beginAllocateToPool.{0,40}already recording
      - Cannot copy between CPU and \w+ tensors during|workspace not initialized for the current \w+ stream
      - CUDA_ERROR_STREAM_CAPTURE_|StreamCaptureStatusInvalidated|thread-local capture sequence|capture was not ended in the same stream
    explanation: An operation that cannot be recorded ran while a graph was being captured.
    advice: &capture-advice Capture less of the model in graphs.
    source: https://github.com/vllm-project/vllm/issues/36843
    examples: ["RuntimeError: Triton Error [CUDA]: operation not permitted when stream is capturing"]

  # Collectives

  - name: nvlink-multicast
    category: collective
    pattern: Failed to bind NVLink SHARP|nvls\.cc.{0,80}Cuda failure
    names: [nccl-no-nvls]
    explanation: NCCL could not set up NVLink multicast.
    advice: Restart NVIDIA's Fabric Manager.
    source: https://github.com/NVIDIA/nccl/issues/1788
    examples: ["transport/nvls.cc:254 NCCL WARN Cuda failure 401 'the operation cannot be performed in the present state'"]

  - name: peer-access-refused
    category: collective
    pattern: Cuda failure (217|.peer access)|peer access is not supported|peer mapping resources exhausted
    remedies: [nccl-no-cumem-host, nccl-no-p2p]
    explanation: The cards cannot reach each other's memory.
    advice: Upgrade the driver, and turn ACS off in the BIOS.
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
    examples: ["transport/shm.cc:590 NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'"]

  - name: gloo-cannot-connect
    category: collective
    pattern: Gloo connectFullMesh failed
    only-these: true
    explanation: The ranks could not connect to each other over Gloo, which often picks the wrong network interface.
    advice: Set GLOO_SOCKET_IFNAME on every node to the interface that links the nodes, such as eth0.
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
    examples: ["RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error"]

  - name: custom-all-reduce-failed
    category: collective
    pattern: 'custom_all_reduce(_hip)?\.cuh?:\d+ .(?!unspecified|device-side|out of memory)'
    names: [no-custom-all-reduce]
    explanation: vLLM's own all-reduce failed between the cards.
    advice: Leave the all-reduce to NCCL.
    source: https://github.com/vllm-project/vllm/issues/5613
    examples: ["Failed: Cuda error /workspace/csrc/custom_all_reduce.cuh:455 'invalid argument'"]

  - name: multicast-failed
    category: collective
    pattern: '(SymmetricMemory|cuMulticast\w*).{0,200}([Ee]rror|failed|invalid)|(Error|failed).{0,200}(CUDASymmetricMemory|cuMulticast)'
    names: [no-multicast]
    remedies: [no-symmetric-memory]
    explanation: PyTorch's symmetric memory could not use NVLink multicast.
    advice: Set TORCH_SYMM_MEM_DISABLE_MULTICAST=1, and check NVIDIA's Fabric Manager.
    source: https://github.com/vllm-project/vllm/issues/53320
    examples: ["RuntimeError: CUDA driver error: invalid argument, in CUDASymmetricMemory.cu:12"]

  - name: symmetric-memory-failed
    category: collective
    pattern: *exception
    context: '(_symmetric_memory/\S+|symm_mem\.py:__init__)$'
    names: [no-symmetric-memory]
    explanation: The all-reduce through symmetric memory could not be set up.
    advice: Leave the all-reduce to NCCL.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/distributed/device_communicators/symm_mem.py
    examples:
      - |
        File "/app/torch/distributed/_symmetric_memory/__init__.py", line 9, in rendezvous
        RuntimeError: CUDA driver error: invalid argument

  # A lost device

  - name: memory-error
    category: device_lost
    pattern: uncorrectable (ECC|NVLink) error|cudaErrorECCUncorrectable|Xid \(.{1,30}\). (48|64|95|140)\b
    explanation: The card's memory returned an error that could not be corrected.
    advice: Reset the card (sudo nvidia-smi --gpu-reset), and replace it if this comes back.
    only-these: true
    passing: true
    source: https://github.com/vllm-project/vllm/issues/5222
    examples: ["RuntimeError: CUDA error: uncorrectable ECC error encountered"]

  - name: off-the-bus
    category: device_lost
    pattern: fallen off the bus|GPU is lost|GpuIsLost|Unable to determine the device handle|GPU requires reset|as wedged
    explanation: The driver can no longer reach the card.
    advice: Reboot, and check the card's power, cooling and seating.
    only-these: true
    passing: true
    source: https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
    examples: ["NVRM: Xid (PCI:0000:05:00): 79, GPU has fallen off the bus."]

  - name: card-needs-a-reset
    category: device_lost
    pattern: 'Xid \(.{1,30}\). ((62|74|79|119|120|143)\b|154\b.{0,120}to .{0,8}\((GPU Reset|Node Reboot) Required)'
    explanation: The driver reports a fault of the card itself, or of its firmware or links.
    advice: Stop what uses the card, and reset it (sudo nvidia-smi --gpu-reset) or reboot. NVIDIA's catalogue explains the Xid's number.
    only-these: true
    passing: true
    source: https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
    examples: ["NVRM: Xid (PCI:0000:05:00): 120, GSP task exception"]

  - name: device-lost
    category: device_lost
    pattern:
      - (UR|ZE|PI)_(RESULT_)?ERROR_DEVICE_LOST|Memory access fault by GPU|HW Exception by GPU|GPU Hang|KERNEL VMFault
      - 'Engine reset: engine_class|HSA_STATUS_ERROR_(EXCEPTION|MEMORY_(FAULT|APERTURE_VIOLATION))|\[drm\].{0,40}Timedout job'
      - 'peer GPU memory over nvlink or a hardware error|CUDA error: contained error'
      - 'amdgpu.{0,60}(\] ((no-)?retry )?page fault|ring \S{1,30} timeout|GPU reset begin)'
    explanation: The driver reset the device under vLLM.
    advice: Look at the kernel's log (sudo dmesg) for resets that go on after vLLM has stopped.
    source: https://github.com/intel/llm-scaler/issues/312
    examples:
      - "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)"
      - "Memory access fault by GPU node-1 (Agent handle: 0x1) on address 0x7f00. Reason: Unknown."

  # Kernels

  - name: flashinfer-sampler-fault
    category: kernel_fault
    pattern: (Top[KP]|MinP|TopKTopP)?(Sampling|Renorm|Mask)(From)?(Probs?|Logits) failed
    names: [no-flashinfer-sampler]
    explanation: FlashInfer's sampling kernel crashed.
    advice: Use PyTorch's sampler.
    source: https://github.com/vllm-project/vllm/issues/19483
    examples: ["RuntimeError: TopKTopPSamplingFromProbs failed with error code an illegal memory access was encountered"]

  - name: flashmla-fault
    category: kernel_fault
    pattern: 'Assertion error \(\S{0,200}flashmla\S{0,200}/sparse/'
    names: [unbroken-graphs]
    explanation: FlashMLA's sparse prefill failed, as it does between the pieces of a broken graph.
    advice: Set VLLM_USE_BREAKABLE_CUDAGRAPH=0. Piecewise graphs take the same path.
    source: https://github.com/vllm-project/vllm/issues/52339
    examples: ["RuntimeError: Assertion error (/flashmla-src/csrc/sm90/prefill/sparse/phase1.cuh:614): Assertion failed."]

  - name: division-by-zero
    category: kernel_fault
    pattern: 'Floating.point exception|Caught signal 8 |SIGFPE received|(exit code:? |'': )-8\b'
    rank: broad
    signals: [8]
    explanation: Native code divided by zero. cuBLAS before 12.4.5.8 does that on an H20.
    advice: On an H20, install nvidia-cublas-cu12 12.4.5.8 or later. Elsewhere, the stack in the log shows where.
    source: https://github.com/vllm-project/vllm/issues/4392
    examples: ["Caught signal 8 (Floating point exception: integer divide by zero)"]

  - name: index-out-of-bounds
    category: kernel_fault
    pattern: 'Assertion .{0,120}(index out of bounds|srcIndex < srcSelectDimSize)'
    remedies: [no-speculation]
    explanation: A kernel read past the end of a table. Under speculation, a draft model shorter than the context does this.
    advice: Drop speculation, or upgrade to vLLM 0.27. Eager mode only hides the bad read.
    source: https://github.com/vllm-project/vllm/issues/21986
    examples: ["kernel.py:37: unknown: block: [0,0,0], thread: [1,0,0] Assertion `index out of bounds: 0 <= tmp5 < 2048` failed."]

  - name: illegal-access
    category: kernel_fault
    pattern:
      - illegal (memory access|instruction) was encountered|misaligned address|unspecified launch failure
      - (cuda|hip)ErrorIllegal(Address|Instruction)|CUDA_ERROR_(ILLEGAL|LAUNCH_FAILED)|hardware stack error|the launch timed out
    explanation: A GPU kernel touched memory that is not its own. The traceback often points elsewhere.
    advice: If no remedy helps, run once with --enforce-eager to find the kernel, on an NVIDIA card also with CUDA_LAUNCH_BLOCKING=1.
    source: https://github.com/vllm-project/vllm/issues/19483
    examples: ["torch.AcceleratorError: CUDA error: an illegal memory access was encountered"]

  - name: application-xid
    category: kernel_fault
    pattern: 'Xid \(.{1,30}\). (8|13|31|32|43|69|109)\b'
    rank: broad
    explanation: The driver stopped a kernel of the process that this line names. The card itself is probably sound.
    advice: If that process is vLLM, its own log from the same second has the error.
    source: https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
    examples: ["NVRM: Xid (PCI:0000:05:00): 31, pid=7, name=python3, MMU Fault: ENGINE GRAPHICS"]

  - name: flashinfer-workspace-full
    category: engine_bug
    pattern: 'in AlignedAllocator|[Ii]ncrease the workspace buffer size|Buffer overflow when allocating memory for batch_'
    names: [fewer-sequences]
    remedies: [triton-attention]
    only-these: true
    explanation: A batch needed more room than FlashInfer's workspace has.
    advice: Run fewer sequences at once, or raise VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE where vLLM has it.
    source: https://github.com/flashinfer-ai/flashinfer/blob/main/include/flashinfer/allocator.h
    examples: ["RuntimeError: Failed to allocate memory for batch_prefill_tmp_v with size 9 and alignment 16 in AlignedAllocator"]

  - name: device-assert
    category: kernel_fault
    pattern: 'device-side assert triggered|thread: \[\d+,\d+,\d+\] Assertion'
    explanation: An assertion failed inside a GPU kernel.
    advice: If no remedy helps, run once with --enforce-eager to find the kernel, on an NVIDIA card also with CUDA_LAUNCH_BLOCKING=1.
    source: https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
    examples: ["RuntimeError: CUDA error: device-side assert triggered"]

  - name: deepgemm-jit-failed
    category: compile
    pattern: 'Assertion error \(\S{0,200}/jit/\w+\.hpp|NVCC compilation failed'
    names: [no-deepgemm]
    explanation: DeepGEMM could not build its kernels.
    advice: Use the makers' own vllm/vllm-openai image, which has the whole CUDA toolkit. Elsewhere, install the toolkit and set CUDA_HOME.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/utils/deep_gemm.py
    examples: ["RuntimeError: Assertion error (csrc/apis/../jit/compiler.hpp:175): false and \"NVCC compilation failed\""]

  - name: deepgemm-fault
    category: kernel_fault
    pattern: 'Assertion error \(\S{0,200}(deepgemm|csrc/apis)'
    names: [no-deepgemm]
    explanation: A DeepGEMM kernel does not support this card or this shape.
    advice: Use the other FP8 kernels.
    source: https://github.com/vllm-project/vllm/issues/40851
    examples: ["RuntimeError: Assertion error (csrc/apis/gemm.hpp:99): Unsupported architecture"]

  - name: nan-logits
    category: kernel_fault
    pattern: NaNs detected in logits|probability tensor contains either
    remedies: &wrong-numbers [no-graphs, default-kv-dtype, no-compile-cache, eager]
    explanation: The model produced NaN.
    advice: Graphs, a quantized KV cache and a stale ~/.triton/cache have each caused this.
    source: https://github.com/vllm-project/vllm/issues/48946
    examples: ["RuntimeError: NaNs detected in logits"]

  - name: native-crash
    category: kernel_fault
    pattern:
      - Segfault encountered|Segmentation fault|Caught signal 11 |SIGSEGV received
      - 'Abort was called at \d+ line|(exit code:? |'': )-11\b|double free or corruption|free\(\): invalid'
    rank: broad
    signals: [11]
    explanation: Native code crashed.
    advice: The stack in the log shows where. Without the guard, set PYTHONFAULTHANDLER=1 to get it.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/executor/multiproc_executor.py
    examples: ["!!!!!!! Segfault encountered !!!!!!!", "Worker proc VllmWorker-0 died unexpectedly (exit code: -11), shutting down executor."]

  # Compilation

  - name: compiler-killed
    category: compile
    pattern: 'Killed signal terminated program|FAILED: \[code=137\]|(cicc|ptxas|nvcc).{0,30}died due to signal 9'
    remedies: [fewer-compile-jobs]
    explanation: A compiler was killed, most likely for lack of RAM.
    advice: Run fewer compilers at once.
    source: https://github.com/flashinfer-ai/flashinfer/pull/3636
    examples: ["c++: fatal error: Killed signal terminated program cc1plus"]

  - name: flashinfer-build-failed
    category: compile
    pattern:
      - 'Ninja build failed|Could not find nvcc|nvcc(: not found| fatal)|FlashInfer requires GPUs with sm75'
      - 'No supported CUDA architectures found|No such file or directory: .(ninja|\S{0,100}nvcc)\b|cubin\.empty\(\)'
    rank: broad
    remedies: [triton-gdn-prefill, no-flashinfer-sampler, triton-attention]
    explanation: FlashInfer could not build its kernels.
    advice: Install flashinfer-cubin and flashinfer-jit-cache, so that nothing is compiled. Or install a recent CUDA toolkit and set CUDA_HOME.
    source: https://github.com/vllm-project/vllm/pull/48956
    examples: ["RuntimeError: Ninja build failed. Ninja output:"]

  - name: compile-failed
    category: compile
    pattern:
      - '(InductorError|BackendCompilerFailed|CppCompileError|PTXASError|CompilationError)\b(:|$)'
      - '^torch\._(dynamo|inductor)\.exc\.\w+|^triton\.\w+\.errors\.\w+|ptxas (fatal|error)|PassManager::run failed'
      - Error building extension
      - 'torch\._(dynamo|inductor)\.exc\.\w+: |ConstraintViolationError: |^Set TORCHDYNAMO_VERBOSE=1 for'
      - 'CalledProcessError: Command .{0,200}\b(gcc|cc|g\+\+|c\+\+|clang|clang\+\+|icpx|hipcc)., '
      - 'ZE_RESULT_ERROR_MODULE_BUILD_FAILURE|UR_RESULT_ERROR_PROGRAM_BUILD_FAILURE|\[aiter\] build .{0,80}failed'
    rank: broad
    explanation: &compile torch.compile or Triton failed.
    advice: &compile-advice Check that gcc works, and delete vLLM's torch_compile_cache folder.
    source: https://github.com/vllm-project/vllm/issues/31199
    examples:
      - "torch._inductor.exc.InductorError: FileNotFoundError: kernel.cubin"
      - "subprocess.CalledProcessError: Command '['/usr/bin/gcc', 'main.c']' returned non-zero exit status 1."

  # Echoes, before the general patterns that would also match them

  - name: peer-disconnected
    category: unexplained
    pattern:
      - Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError|[Bb]roken pipe
      - '[Ff]ailed to recv, got 0 bytes|Connection was likely closed'
    rank: echo
    explanation: The connection to another process of the launch broke, and this log does not say why.
    advice: Look in the logs of the other ranks and nodes for the first error. If none has one, check the network.
    source: https://github.com/pytorch/gloo/blob/main/gloo/transport/tcp/pair.cc
    examples:
      - |
        RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.7]:4242
        ERROR 01-02 03:04:05 [core.py:9] EngineCore encountered a fatal error.

  - name: killed
    category: unexplained
    pattern: '(died unexpectedly \(exit code: |died with exit code |Failed core proc.{0,200}'': )-(9|15)\b'
    rank: exception
    signals: [1, 2, 9, 15]
    from-outside: true
    explanation: A signal from outside ended a process of vLLM.
    advice: If nobody sent it, look for the OOM killer in the kernel's log (sudo dmesg).
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/executor/multiproc_executor.py
    examples: ["Worker proc VllmWorker-0 died unexpectedly (exit code: -9), shutting down executor."]

  - name: engine-died
    category: unexplained
    pattern:
      - '^(EngineCore (failed to start|encountered a fatal error)|WorkerProc (failed|hit an exception))'
      - '^(\w+: )?(WorkerProc initialization failed|Engine core initialization failed|Engine process failed to start)'
      - '^(\w+: )?(Frontend process failed during|Executor failed|Process .{1,60} died with exit code)'
      - '^(Worker proc|Engine core proc|RayWorkerProc|\[shutdown\] MPClient: engine core).{0,80} (died|exited) unexpectedly'
      - '^(\w+: )?Engine core process .{1,60} died unexpectedly'
      - '^AsyncLLM output_handler failed|^(\w+\.){0,8}\w*(EngineDeadError|ActorDiedError|RayActorError)\b'
      - '^RuntimeError\(.Engine process \(pid \d+\) died'
    word: exited unexpectedly
    rank: echo
    confirms: true
    explanation: &unexplained A process of vLLM died, and the log gives no cause.
    advice: &unexplained-advice Something may have killed it. Look for the OOM killer in the kernel's log (sudo dmesg).
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/core_client.py
    examples:
      - "(APIServer pid=7) WARNING 01-02 03:04:05 [core_client.py:9] [shutdown] MPClient: engine core exited unexpectedly; starting cleanup"

  - name: teardown
    category: none
    pattern: '^(RuntimeError: (Worker failed with error .)?cancelled|EOFError$|[\w.]*(CancelledError|EngineGenerateError|ContextTerminated))'
    explanation: What the other processes raise while a dead one is cleaned up.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/distributed/device_communicators/shm_broadcast.py
    examples: ["(EngineCore pid=7) RuntimeError: cancelled"]

  # General patterns

  - name: node-never-joined
    category: collective
    pattern: Timed out after \d+ seconds waiting for clients|client socket has (timed out|failed to connect to any)
    rank: broad
    only-these: true
    passing: true
    explanation: The ranks did not all meet in time, so a node is late, down or out of reach.
    advice: Check that every node runs, and can reach --master-addr on --master-port.
    source: https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/TCPStore.cpp
    examples: ["torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 1/2 clients joined."]

  - name: collective-timed-out
    category: collective
    pattern:
      - Watchdog caught collective operation timeout|Timed out waiting \d+ms for (recv|send)
      - ProcessGroupNCCL.s watchdog got stuck|Some NCCL operations have failed or timed out
    rank: broad
    explanation: A rank never joined a collective operation.
    advice: On PCIe, turn ACS and the IOMMU off in the BIOS. On several nodes, check the network between them.
    source: https://github.com/vllm-project/vllm/issues/33041
    examples: ["[rank1]:[E102 03:04:05.1 ProcessGroupNCCL.cpp:632] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)"]

  - name: oneccl-failed
    category: collective
    pattern: 'oneCCL: |CCL_ERROR'
    rank: broad
    remedies: [ccl-no-ipc-cache, ccl-no-sycl-kernels]
    explanation: oneCCL failed between the cards.
    advice: In a container, mount /dev/dri/by-path and add the SYS_PTRACE capability.
    source: https://github.com/vllm-project/vllm/issues/41663
    examples: ["RuntimeError: oneCCL: ze_fd_manager.cpp:144 init_device_fds: EXCEPTION: opendir failed"]

  - name: collective-failed
    category: collective
    pattern:
      - '[NR]CCL (error|communicator was aborted)|nccl(System|Internal|UnhandledCuda)Error|ncclInvalid(Usage|Argument)'
      - 'Dist(Backend|Network|Store)Error: |gloo/transport/'
      - 'DeepEP (error: |timeout)|Error: .{0,200}(XCCL(Utils| error)|\[SymmDeviceMemory\])|HCCL (function )?error'
      - 'allreduce workspace must be initialized|Failed: \w+ error \S{0,200}(DeepEP|deep_ep)'
    rank: broad
    explanation: Communication between the ranks failed.
    advice: Run once with NCCL_DEBUG=INFO, or on Arc with CCL_LOG_LEVEL=info. Check the size of /dev/shm, and on several nodes GLOO_SOCKET_IFNAME.
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
    examples: ["RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)"]

  - name: nccl-warning-before-death
    category: collective
    pattern: NCCL WARN Cuda failure
    rank: stray
    explanation: A CUDA call failed inside NCCL.
    advice: Check that the driver suits this build of NCCL, and that the cards can reach each other.
    source: https://github.com/vllm-project/vllm/issues/20226
    examples:
      - |
        node:7:7 [0] init.cc:9 NCCL WARN Cuda failure 'operation not supported'
        ERROR 01-02 03:04:05 [multiproc_executor.py:9] WorkerProc failed to start.

  - name: device-error-in-capture
    category: graph_capture
    pattern: '(CUDA|HIP) error: '
    context: &capturing
      - ':(capture_(model|begin|end)|_capture_cudagraphs|_warmup_and_capture|build_for_cudagraph_capture)\b|cudagraph_utils\.py:capture'
      # This sets up a small KV cache before it captures anything.
      - ':profile_cudagraph_memory\b(?! \S*:_init_minimal_kv_cache)'
    rank: broad
    explanation: &in-capture The model failed while its graphs were being captured.
    advice: *capture-advice
    source: https://github.com/vllm-project/vllm/issues/48749
    examples:
      - |
        File "/app/torch/cuda/graphs.py", line 9, in capture_end
        torch.AcceleratorError: CUDA error: operation not permitted

  - name: device-error
    category: kernel_fault
    pattern:
      - '(CUDA|HIP|Cuda)( driver| runtime)? error(:| \()|(CU|HIP)(BLAS|DNN)_STATUS_\w+|Triton Error \[|AcceleratorError: '
      - 'UR_RESULT_ERROR_|Native API failed|(cutlass|CUTLASS).{0,60}([Ee]rror|failed)|RuntimeError: Error Internal'
      - 'RuntimeError: (Error in function .\w+|could not (create|execute) a primitive|Unsupported kernel config)'
      - 'does not support this GEMM problem|Assertion error \(\S{1,300}\.cuh?:\d+\)|The Inner error is reported as above'
      - 'Error: .{0,40}(Check failed: .{0,40}cudaSuccess|cuDNN Frontend error|\[TensorRT-LLM\]\[ERROR\])'
      - 'NPU function error: |instance of .sycl::\S{0,20}exception|ZE_RESULT_ERROR_'
    rank: broad
    explanation: The device's runtime or one of its libraries returned an error.
    advice: If no remedy helps, run once with --enforce-eager to find the kernel, on an NVIDIA card also with CUDA_LAUNCH_BLOCKING=1.
    source: https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html
    examples:
      - "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"
      - "RuntimeError: Error in function 'run' at kernel.cu:9: Got CUDA error."

  - name: invalid-configuration
    category: config
    pattern: 'validation errors? for (\w+Config|\w*Args)\b'
    continues: true
    rank: broad
    explanation: &refused vLLM refused its configuration.
    advice: *refused-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/vllm.py
    examples: ["pydantic_core._pydantic_core.ValidationError: 1 validation error for SpeculativeConfig"]

  - name: ready-timeout
    category: hang
    pattern: Timed out waiting for engine(s to send initial message| core processes to start)
    rank: symptom
    names: [longer-ready-timeout]
    only-these: true
    explanation: vLLM's API server stopped waiting for an engine that was still starting.
    advice: Raise VLLM_ENGINE_READY_TIMEOUT_S, which vLLM has from 0.14. A large model on a slow disk needs more than its 600 s.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/core_client.py
    examples: ["TimeoutError: Timed out waiting for engine core processes to start."]

  - name: engine-timed-out
    category: hang
    pattern:
      - 'RPC call to \w+ timed out|RayChannelTimeoutError|ray\.exceptions\.GetTimeoutError|Engine iteration timed out|No heartbeat received'
      - 'Timed out waiting for engine|Did not receive response from front-end'
      - '^(\w+\.){0,3}TimeoutError$'
    rank: symptom
    explanation: &hang The engine stopped making progress, and the log shows no deeper cause.
    advice: &hang-advice With py-spy installed, the guard saves the stacks of a hung engine with the incident.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/executor/multiproc_executor.py
    examples: ["TimeoutError: RPC call to execute_model timed out."]

  - name: worker-never-answers
    category: hang
    pattern: ^No available shared memory broadcast block
    word: shared memory broadcast
    rank: symptom
    repeats: 3
    explanation: The engine has waited minutes for a worker. That is normal only during a long compilation.
    advice: *hang-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/distributed/device_communicators/shm_broadcast.py
    examples:
      - |
        INFO 01-02 03:04:05 [shm_broadcast.py:9] No available shared memory broadcast block found in 60 seconds.
        INFO 01-02 03:05:05 [shm_broadcast.py:9] No available shared memory broadcast block found in 60 seconds.
        INFO 01-02 03:06:05 [shm_broadcast.py:9] No available shared memory broadcast block found in 60 seconds.

  # Any other exception, judged by where it was raised

  - name: kv-transfer-failed
    category: engine_bug
    pattern: '^[\w.]*nixl\w+Error\b|NIXL_ERR_'
    # A connector logs the failures that it survives from files of its own.
    context: '<(\S*(core|executor)\.py|EngineCore\w*|\w*Worker[\w-]*|)>'
    rank: exception
    only-these: true
    explanation: &connector The KV connector failed, and took the engine with it.
    advice: &connector-advice Check the connector's peers and network, and that its library suits this vLLM. Without --kv-transfer-config, vLLM serves without it.
    source: https://github.com/vllm-project/vllm/tree/main/vllm/distributed/kv_transfer
    examples: ["nixl._bindings.nixlRemoteDisconnectError: NIXL_ERR_REMOTE_DISCONNECT"]

  - name: exception-in-kv-connector
    category: engine_bug
    pattern: *exception
    context: '<(\S*(core|executor)\.py|EngineCore\w*|\w*Worker[\w-]*|)>.*(/kv_transfer/|/(lmcache|mooncake|nixl\w*)/)\S*$'
    rank: exception
    only-these: true
    explanation: *connector
    advice: *connector-advice
    source: https://github.com/vllm-project/vllm/tree/main/vllm/distributed/kv_transfer
    examples:
      - |
        File "/app/vllm/distributed/kv_transfer/kv_connector/v1/offloading_connector.py", line 9, in start_load_kv
        KeyError: 'request-7'

  - name: exception-in-compiler
    category: compile
    pattern: *exception
    context: '(torch/_inductor/(codecache|compile_fx|runtime/triton|standalone)|triton/(compiler|backends|runtime/(build|cache))|vllm/compilation/(compiler_interface|caching)|flashinfer/jit/)\S*( \S+){0,6}$'
    rank: exception
    explanation: *compile
    advice: *compile-advice
    source: https://github.com/vllm-project/vllm/issues/24915
    examples:
      - |
        File "/app/vllm/compilation/compiler_interface.py", line 9, in load
        _pickle.UnpicklingError: pickle data was truncated

  - name: exception-in-cached-graph
    category: compile
    pattern: *exception
    context: '(torch_compile_cache|torchinductor_\w*|inductor_cache)/\S*$'
    rank: exception
    explanation: The code that torch.compile made, or found in its cache, does not suit this launch.
    advice: Delete the folder of vLLM's torch_compile_cache that the traceback names.
    source: https://github.com/vllm-project/vllm/issues/24915
    examples:
      - |
        File "/root/.cache/vllm/torch_compile_cache/ab/inductor_cache/c.py", line 3, in call
        ValueError: too many values to unpack (expected 2)

  - name: exception-in-capture
    category: graph_capture
    pattern: *exception
    context: *capturing
    rank: exception
    explanation: *in-capture
    advice: *capture-advice
    source: https://github.com/vllm-project/vllm/issues/9094
    examples:
      - |
        File "/app/vllm/v1/worker/gpu_model_runner.py", line 9, in capture_model
        AssertionError

  - name: exception-in-collective
    category: collective
    pattern: *exception
    context: '(distributed_c10d|pynccl\w*|custom_all_reduce|flashinfer_all_reduce|deep_ep/\S{1,40})\.py:\S+$'
    rank: exception
    explanation: Communication between the ranks failed.
    advice: Run once with NCCL_DEBUG=INFO, or on Arc with CCL_LOG_LEVEL=info.
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
    examples:
      - |
        File "/app/torch/distributed/distributed_c10d.py", line 9, in new_group
        RuntimeError: Unable to find interface for: [0.0.0.7]

  - name: exception-while-importing
    category: install
    pattern: *exception
    context: '-packages/(?!vllm/entrypoints/)\S{1,200}:<module>( \S+){0,2}$'
    rank: exception
    explanation: A package failed while it was being imported, most likely because it does not suit another.
    advice: Reinstall vLLM in a fresh environment; `pip check` lists the conflicts.
    source: https://github.com/odysseus-dev/odysseus/issues/191
    examples:
      - |
        File "/app/site-packages/transformers/integrations/foo.py", line 9, in <module>
        TypeError: Foo.__init__() got an unexpected keyword argument 'bar'

  - name: unsupported-at-start
    category: config
    pattern: '^(Value|NotImplemented|Assertion|Runtime)Error: .{0,200}(not (\w+ )?support|[Uu]nsupported|only support|compute capability)'
    context: ':(get_attn_backend\w*|get_quant_method|create_weights|init_device|initialize_kv_cache|initialize_attn_backend)\b'
    rank: exception
    explanation: The engine found while starting that a setting does not suit this card or this model.
    advice: *refused-advice
    source: https://github.com/vllm-project/vllm/issues/42587
    examples:
      - |
        File "/app/vllm/v1/attention/selector.py", line 9, in get_attn_backend
        NotImplementedError: This KV cache dtype is not supported.

  - name: exception-while-loading
    category: model
    pattern: *exception
    context:
      - ':(load_weights|_load_(module|param|w13|w2)|load_\w{1,30}_weights?|\w{0,30}weight_loader\w*|\w{1,30}_weights_iterator)\b'
      - ':(get_tokenizer|from_pretrained|get_config|initialize_model)\b|transformers/models/\S{1,100}:__init__$'
    rank: exception
    explanation: *checkpoint
    advice: *checkpoint-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/model_executor/model_loader/default_loader.py
    examples:
      - |
        File "/app/vllm/model_executor/models/llama.py", line 9, in load_weights
        KeyError: 'lm_head.qweight'

  - name: exception-in-configuration
    category: config
    pattern: *exception
    context:
      - ':(create_engine_config|create_model_config|validate_parsed_serve_args|parse_args|check_and_update_config|validate_api_server_args)\b'
      - ':(create_ssl_context|create_server_(unix_)?socket|(load|validate)_chat_template|init_app_state)\b'
      - 'vllm/(config/\w+|engine/arg_utils)\.py:(?![gs]et_current)\S+$'
    rank: exception
    explanation: *refused
    advice: *refused-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/engine/arg_utils.py
    examples:
      - |
        File "/app/vllm/engine/arg_utils.py", line 9, in create_engine_config
        NotImplementedError: Concurrent Partial Prefill is not supported.
      - |
        File "/app/vllm/entrypoints/openai/api_server.py", line 9, in create_server_socket
        socket.gaierror: [Errno -2] Name or service not known

  - name: refused-before-any-request
    category: config
    pattern:
      - '^(Value|NotImplemented|Assertion)Error: .{0,200}(not (\w+ )?(support|compatible)|[Uu]nsupported|only (\w+ )?support|compute capability)'
      - '^(Value|NotImplemented|Assertion|Runtime)Error: .{0,400}[ `''"]--[a-z]{2,20}-[a-z]'
    context: '^(?!.*(fatal error|:(execute_model|sample_tokens|run_busy_loop|schedule|step\w*)\b)).*<(\S*(core|executor)\.py|EngineCore\w*|\w*Worker[\w-]*)>'
    rank: exception
    explanation: The engine refused a setting, and nothing in the traceback points at a request.
    advice: *refused-advice
    source: https://github.com/vllm-project/vllm/issues/42587
    examples: ["(EngineCore pid=7) ValueError: FooForCausalLM does not support LoRA yet."]

  - name: lacking-at-the-start
    category: config
    pattern: &lacking
      - '^(\w+\.){0,4}(Value|NotImplemented|Assertion|Runtime|Type|OS|Attribute)Error: .{0,300}(not (\w+ ){0,2}(support|available|implemented|built|compiled|enabled|compatible)|[Uu]n(supported|available|implemented)|[Ii]ncompatible|only (\w+ ){0,2}(support|available|implemented)|(support|available|implemented)\w* only|requires (SM|sm_?|CUDA |[Cc]ompute|Hopper|Blackwell|Ampere))'
      - '^NotImplementedError\b'
    context: '^(?!.*fatal error).*(failed to start|:(load_model|init_device|init_worker|determine_available_memory|profile_run|compile_or_warm_up_model|_initialize_kv_caches|process_weights_after_loading)\b)'
    rank: exception
    explanation: While starting, the engine found that this card or this build lacks something that the launch needs.
    advice: *refused-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/core.py
    examples:
      - |
        (EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] EngineCore failed to start.
        (EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] RuntimeError: The fused kernel was not built for this device.

  - name: engine-exception
    category: engine_bug
    pattern: *exception
    context: '<(\S*(core|executor|worker_base|engine|ray_utils)\.py|EngineCore\w*|\w*Worker[\w-]*)>|vllm/(v1/(engine/core|worker|executor|core)|worker/|entrypoints/cli/main)'
    rank: exception
    explanation: &bug An exception killed the engine.
    advice: &bug-advice This is probably a bug in vLLM. `guarded-vllm incidents last --markdown` writes a report.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/core.py
    examples:
      - "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] IndexError: list index out of range"
      - "(EngineCore) KeyError: 'a'"
      - |
        File "/app/vllm/v1/worker/gpu_model_runner.py", line 9, in execute_model
        File "/app/vllm/lora/punica_wrapper/punica_gpu.py", line 9, in add_lora_linear
        AssertionError
      - |
        ERROR 01-02 03:04:05 [core.py:9] Invocation of add_lora method failed
        ERROR 01-02 03:14:05 [core.py:9] EngineCore encountered a fatal error.
        ERROR 01-02 03:14:05 [core.py:9] ValueError: This request type is not supported.

  - name: worker-exception
    category: engine_bug
    pattern: '^RuntimeError: Worker failed with error'
    rank: exception
    explanation: *bug
    advice: *bug-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/executor/multiproc_executor.py
    examples: ["RuntimeError: Worker failed with error 'shape mismatch', please check the stack trace above"]

  - name: setting-refused
    category: config
    pattern:
      - '^(Value|NotImplemented|Type)Error: .{0,200}(not (\w+ )?(support|compatible)|[Uu]nsupported|only (\w+ )?support|compute capability)'
      - '^(Value|NotImplemented|Type|Assertion|Runtime)Error: .{0,400}([ `''"]--[a-z]{2,20}-[a-z]|\bVLLM_[A-Z])'
    rank: stray
    explanation: The exception's words say that a setting was refused.
    advice: *refused-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/vllm.py
    examples: ["ValueError: This attention backend does not support a sliding window."]

  - name: something-is-lacking
    category: config
    pattern: *lacking
    context: '^(?!.*(fatal error|:(execute_model|sample_tokens|run_busy_loop|schedule|step\w*)\b)).'
    rank: stray
    explanation: The exception's words say that this card or this build lacks something that the launch needs.
    advice: *refused-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/core.py
    examples: ["RuntimeError: Pinned buffers are not available on this platform."]

  - name: exception-of-another-name
    category: engine_bug
    pattern: '^([a-z_]\w*\.){1,8}(?!\w*(Error|Exception|Warning)\b)[A-Z][a-z]\w+(: |$)|^Stop(Async)?Iteration\b'
    context: '\.py:\S+$'
    rank: stray
    explanation: &unknown The log has an exception that the guard does not know.
    advice: &unknown-advice Search vLLM's issues for that line. If the log begins after the first error, diagnose more of it.
    source: https://docs.python.org/3/library/traceback.html
    examples:
      - |
        File "/app/zmq/sugar/socket.py", line 9, in recv
        zmq.error.Again: Resource is away

  - name: exception-before-death
    category: engine_bug
    pattern: *exception
    rank: stray
    explanation: *unknown
    advice: *unknown-advice
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/async_llm.py
    examples:
      - |
        AttributeError: 'NoneType' object has no attribute 'shape'
        RuntimeError: Engine core initialization failed. See root cause above.

  # What the guard sees for itself

  - name: died
    category: unexplained
    rank: echo
    explanation: *unexplained
    advice: *unexplained-advice
    source: https://github.com/vllm-project/vllm/issues/48966

  - name: folder-removed
    category: host_resources
    from-outside: true
    explanation: Something removed the temporary folder with vLLM's sockets while it started.
    advice: Have the cleaner of temporary files leave the folders gv-* alone, or set TMPDIR to another place.
    source: https://www.freedesktop.org/software/systemd/man/latest/tmpfiles.d.html

  - name: oom-killed
    category: host_resources
    rank: broad
    remedies: [fewer-compile-jobs]
    explanation: The kernel killed a process of vLLM because its cgroup ran out of RAM.
    advice: Raise the memory limit of the container or the unit. Compiling kernels can take several GiB for each job.
    source: https://docs.kernel.org/admin-guide/cgroup-v2.html

  - name: stalled
    category: hang
    rank: symptom
    explanation: *hang
    advice: If the engine was only slow, raise the timeout that the evidence names.
    source: https://github.com/vllm-project/vllm/issues/52319

  - name: frozen
    category: hang
    from-outside: true
    explanation: A signal or a debugger has stopped a process of vLLM.
    advice: To pause vLLM on purpose, use its sleep mode, or raise --stall-timeout.
    source: https://man7.org/linux/man-pages/man5/proc_pid_stat.5.html

  - name: stuck-start
    category: hang
    rank: symptom
    remedies: [nccl-no-p2p, ccl-no-sycl-kernels]
    explanation: The start made no progress. With several cards it usually spins in a collective.
    advice: If it is only slow, raise --startup-timeout.
    source: https://github.com/vllm-project/vllm/issues/33041

  - name: garbage-output
    category: kernel_fault
    remedies: *wrong-numbers
    explanation: The server answers, but with NaN log-probabilities or one meaningless token.
    advice: Graphs, a quantized KV cache and a stale ~/.triton/cache have each caused this.
    source: https://github.com/vllm-project/vllm/issues/48946

  - name: wrong-answers-cold
    category: wrong_answers
    remedies: [no-graphs, default-kv-dtype, no-deepgemm, no-speculation]
    explanation: The server answers, but it no longer copies a list of words.
    advice: Check the weight files, the quantization and the KV cache's dtype, and try another version of vLLM.
    source: https://github.com/vllm-project/vllm/issues/48946

  - name: wrong-answers-cached
    category: wrong_answers
    names: [no-prefix-caching]
    remedies: [default-kv-dtype, no-speculation]
    explanation: The server answers wrongly where it takes the prompt from its prefix cache.
    advice: Add --no-enable-prefix-caching, or try another version of vLLM.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/core/kv_cache_manager.py

  - name: wrong-answers-batch
    category: wrong_answers
    remedies: [no-async-scheduling, no-graphs, no-speculation]
    explanation: The server answers wrongly where it runs several requests together.
    advice: Try --enforce-eager, or another version of vLLM.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/compilation/cuda_graph.py

  - name: useless-speculation
    category: none
    names: [no-speculation]
    explanation: Almost no draft tokens are accepted, so speculation only slows the server.
    advice: Check that the draft was made for this model.
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/spec_decode/metrics.py

  - name: sick-card
    category: device_lost
    explanation: The driver says that a card needs a person.
    advice: Run the command that the evidence gives.
    source: https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
