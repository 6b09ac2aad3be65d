# What the guard may change after a failure. docs/remedies.md explains each key.

# For each category, the remedies in the order they are tried, after those that the signature gives.
# Those in a list of their own are equal guesses, of which one that keeps the compile cache comes first.
ladders:
  kernel_fault:
    - no-flashinfer-sampler
    - [no-xpu-sampler, no-async-scheduling]
    - no-monokernel
    - piecewise-graphs
    - no-graphs
    - no-speculation
    - no-deepgemm
    - [triton-attention, no-prefix-caching]
    - eager
    - safe-mode
  graph_capture: [piecewise-graphs, no-speculation, no-graphs, eager, safe-mode]
  compile: [no-compile-cache, no-compile, eager, safe-mode]
  collective:
    - only-nccl-all-reduce
    - [no-custom-all-reduce, no-symmetric-memory, no-flashinfer-all-reduce]
    - nccl-no-p2p
    - ccl-no-ipc-cache
    - ccl-no-sycl-kernels
    - ccl-no-p2p
    - ccl-ring
    - safe-mode
  device_lost: [no-speculation, ccl-simple-kernels, ccl-no-sycl-kernels, no-graphs, fewer-sequences, safe-mode]
  out_of_memory: [less-memory, smaller-kv-cache, fewer-sequences, no-graphs]
  kv_cache: [more-memory, shorter-context]
  hang:
    - no-flashinfer-sampler
    - ccl-no-ipc-cache
    - no-async-scheduling
    - only-nccl-all-reduce
    - no-custom-all-reduce
    - ccl-no-sycl-kernels
    - no-speculation
    - no-graphs
    - safe-mode
  wrong_answers: [no-graphs, no-async-scheduling, no-prefix-caching, safe-mode]
  engine_bug: [no-async-scheduling, [no-speculation, no-prefix-caching], safe-mode]
  unexplained: [[no-flashinfer-sampler, no-async-scheduling], safe-mode]

remedies:
  - name: no-flashinfer-sampler
    reason: PyTorch samples the tokens in place of FlashInfer.
    cost: slightly slower top-p and top-k sampling
    platforms: [cuda]
    env: {VLLM_USE_FLASHINFER_SAMPLER: 0}
    unless: [pooling]
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/19483

  - name: no-xpu-sampler
    reason: PyTorch samples the tokens in place of the XPU kernel.
    cost: slightly slower top-p and top-k sampling
    platforms: [xpu]
    versions: ">=0.21"
    env: {VLLM_XPU_USE_SAMPLER_KERNEL: 0}
    unless: [pooling]
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/blob/main/vllm/envs.py

  - name: no-async-scheduling
    reason: vLLM no longer prepares the next step while the last one runs.
    cost: a little throughput, and more of it with speculative decoding
    versions: ">=0.10.0"
    args: {async-scheduling: false}
    # The key holds disable_nccl_for_dp_synchronization, whose default follows this flag.
    loses-compile-cache: {versions: ">=0.12"}
    source: https://github.com/vllm-project/vllm/issues/50021

  - name: piecewise-graphs
    reason: Attention runs outside the captured graphs.
    cost: slower decoding of small batches
    refused-with: [needs-full-graphs, overlaps-batches]
    costly: true
    platforms: &gpus [cuda, rocm, xpu]
    changes:
      - {versions: "<0.10.1", args: {compilation-config.full_cuda_graph: null}}
      - {versions: ">=0.10.1", args: {compilation-config.cudagraph_mode: PIECEWISE}}
    unless:
      - without-graphs
      # Piecewise graphs need either of these.
      - {traits: [not-compiled], env: {VLLM_USE_BREAKABLE_CUDAGRAPH: false}}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/36843

  - name: no-graphs
    reason: vLLM captures no CUDA or XPU graphs, and still compiles the model.
    cost: much slower decoding of small batches
    refused-with: [needs-full-graphs]
    costly: true
    platforms: *gpus
    changes:
      - {versions: "<0.10.1", args: {compilation-config.use_cudagraph: false, compilation-config.full_cuda_graph: null}}
      - {versions: ">=0.10.1", args: {compilation-config.cudagraph_mode: NONE}}
      - {platforms: [xpu], versions: ">=0.19,<0.31", env: {VLLM_XPU_ENABLE_XPU_GRAPH: 0}}
    unless: [without-graphs]
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/compilation.py

  - name: no-compile-cache
    reason: vLLM compiles afresh, in case its cache is damaged. Where the log names the folder, that is moved aside once instead.
    cost: slower starts
    env: {VLLM_DISABLE_COMPILE_CACHE: 1}
    unless: [not-compiled]
    moves-the-cache: true
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/24915

  - name: no-compile
    reason: vLLM does not run torch.compile.
    cost: slower decoding, with no fused kernels and no piecewise graphs
    costly: true
    versions: ">=0.10.1"
    changes:
      - {versions: "<0.11.1", args: {compilation-config.level: 0}}
      - {versions: ">=0.11.1", args: {compilation-config.mode: 0}}
      # Piecewise graphs without compilation fail an assertion in these versions.
      - {versions: "<0.12", args: {compilation-config.cudagraph_mode: NONE}}
    unless: [not-compiled]
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/vllm.py

  - name: eager
    reason: The model runs with no compilation and no graphs.
    cost: often half of the decoding speed or more
    refused-with: [needs-full-graphs]
    costly: true
    args: {enforce-eager: true}
    changes:
      # In these versions an explicit level survives --enforce-eager.
      - {versions: "<0.17", args: {compilation-config.level: null}}
      - {versions: ">=0.11.1,<0.17", args: {compilation-config.mode: null}}
    unless: [{traits: [not-compiled, without-graphs]}]
    source: https://github.com/vllm-project/vllm/issues/9094

  - name: no-speculation
    reason: Speculative decoding is off.
    cost: the decoding speed that speculation gained
    refused-with: [needs-speculation]
    visible-with: [kv-connector]
    costly: true
    args: {speculative-config: null}
    changes:
      - {versions: ">=0.22", args: {spec-method: null, spec-model: null, spec-tokens: null}}
    loses-compile-cache: true
    source: https://github.com/noonghunna/club-3090/issues/758

  - name: no-deepgemm
    reason: vLLM uses FP8 kernels other than DeepGEMM's.
    cost: slower FP8 models on Hopper and Blackwell
    platforms: [cuda]
    env: {VLLM_USE_DEEP_GEMM: 0}
    unless: [{none-of: [quantized, {model: {index_topk: ">0"}}]}]
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/40851

  - name: no-monokernel
    reason: The model decodes with its ordinary kernels, in place of one fused kernel.
    cost: the decoding speed that --monokernel gained
    costly: true
    versions: ">=0.33"
    args: {monokernel: null, kernel-config.monokernel: null, additional-config.decode_backend: null}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/blob/main/vllm/config/kernel.py

  - name: triton-gdn-prefill
    reason: Triton does the prefill of the GDN layers in place of FlashInfer.
    cost: slightly slower prefill
    platforms: [cuda]
    versions: ">=0.18"
    args: {gdn-prefill-backend: triton}
    when: gdn
    unless: [{card: {capability: "<9"}}]
    loses-compile-cache: true
    source: https://github.com/flashinfer-ai/flashinfer/issues/3986

  - name: marlin-experts
    reason: The experts run on Marlin, which needs no FP8 in the card.
    cost: slower prefill
    platforms: [cuda]
    versions: ">=0.17"
    args: {moe-backend: marlin}
    unless: [{none-of: [quantized]}]
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/54318

  - name: unbroken-graphs
    reason: vLLM does not break its graphs around attention.
    cost: a slower start, since the model is compiled
    versions: ">=0.22"
    env: {VLLM_USE_BREAKABLE_CUDAGRAPH: 0}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/52339

  - name: no-autotuning
    reason: FlashInfer takes its default kernels, and does not try them all at the start.
    cost: a little throughput
    platforms: [cuda]
    versions: ">=0.16"
    args: {enable-flashinfer-autotune: false}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/46238

  - name: triton-attention
    reason: vLLM uses the Triton attention backend.
    cost: slower attention, most of all on long contexts
    refused-with:
      - latent-attention
      - {traits: [fp8-cache], card: {capability: "<8.9"}}
      - {args: {kv-cache-dtype: {matches: '(turboquant|nvfp4).*'}}}
    visible-with: [kv-connector]
    costly: true
    platforms: *gpus
    changes:
      - {versions: "<0.11", platforms: [cuda], env: {VLLM_ATTENTION_BACKEND: TRITON_ATTN_VLLM_V1}}
      - {versions: ">=0.11,<0.13", env: {VLLM_ATTENTION_BACKEND: TRITON_ATTN}}
      - {versions: ">=0.13", args: {attention-config.backend: null, attention-backend: TRITON_ATTN}}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/48082

  - name: no-prefix-caching
    reason: vLLM does not reuse the KV cache between requests.
    cost: shared prompts are computed again each time
    refused-with: [needs-prefix-caching]
    costly: true
    args: {enable-prefix-caching: false}
    loses-compile-cache: hybrid
    source: https://github.com/vllm-project/vllm/issues/19285

  - name: no-custom-all-reduce
    reason: NCCL does the all-reduce in place of vLLM's own kernel.
    cost: slightly slower small batches
    when: tensor-parallel
    platforms: &nccl [cuda, rocm]
    args: {disable-custom-all-reduce: true}
    source: https://github.com/vllm-project/vllm/issues/5613

  - name: no-symmetric-memory
    reason: The all-reduce does not go through PyTorch's symmetric memory.
    cost: slightly slower all-reduce on NVLink
    when: tensor-parallel
    platforms: [cuda]
    versions: ">=0.10.2"
    env: {VLLM_ALLREDUCE_USE_SYMM_MEM: 0}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/blob/main/vllm/distributed/device_communicators/symm_mem.py

  - name: no-flashinfer-all-reduce
    reason: vLLM does not use FlashInfer's all-reduce, alone or fused with the norm.
    cost: slightly slower all-reduce on NVLink
    when: tensor-parallel
    platforms: [cuda]
    versions: ">=0.12"
    args: {compilation-config.pass_config.fuse_allreduce_rms: false}
    changes:
      - {versions: ">=0.17", env: {VLLM_ALLREDUCE_USE_FLASHINFER: 0}}
      - {when: {env: {VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC: 1}}, env: {VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC: 0}}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/48071

  - name: no-multicast
    reason: PyTorch's symmetric memory does not use NVLink multicast.
    cost: slightly slower all-reduce
    several-devices: true
    platforms: [cuda]
    env: {TORCH_SYMM_MEM_DISABLE_MULTICAST: 1}
    source: https://github.com/vllm-project/vllm/issues/53320

  - name: only-nccl-all-reduce
    reason: The three all-reduces that vLLM prefers to NCCL's are off.
    cost: slightly slower small batches
    includes: [no-custom-all-reduce, no-symmetric-memory, no-flashinfer-all-reduce]
    source: https://github.com/vllm-project/vllm/blob/main/vllm/distributed/device_communicators/cuda_communicator.py

  - name: nccl-no-p2p
    reason: Traffic between the cards goes through the host.
    cost: slower tensor parallelism, much slower on NVLink
    costly: true
    several-devices: true
    platforms: *nccl
    env: {NCCL_P2P_DISABLE: 1}
    args: {disable-custom-all-reduce: true}
    source: https://github.com/vllm-project/vllm/issues/33041

  - name: nccl-no-nvls
    reason: NCCL does not use NVLink multicast.
    cost: slower all-reduce on NVSwitch
    several-devices: true
    platforms: [cuda]
    env: {NCCL_NVLS_ENABLE: 0}
    unless: [{card: {link: pcie}}, {card: {capability: "<9"}}]
    source: https://github.com/NVIDIA/nccl/issues/1788

  - name: nccl-no-cumem-host
    reason: NCCL shares host memory through /dev/shm.
    cost: more use of /dev/shm
    several-devices: true
    platforms: [cuda]
    env: {NCCL_CUMEM_HOST_ENABLE: 0}
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md

  - name: ccl-no-ipc-cache
    reason: oneCCL opens its IPC handles afresh each time.
    cost: about 3% of throughput, as reported
    several-devices: true
    platforms: [xpu]
    env: {CCL_ZE_CACHE_OPEN_IPC_HANDLES: 0}
    source: https://github.com/vllm-project/vllm/issues/41663

  - name: ccl-simple-kernels
    reason: oneCCL uses its simple SYCL kernels for messages of any size.
    cost: slower large all-reduces
    several-devices: true
    platforms: [xpu]
    env:
      CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD: 4294967296
      CCL_SYCL_REDUCE_SCATTER_SIMPLE_THRESHOLD: 4294967296
      CCL_SYCL_ALLGATHERV_SIMPLE_THRESHOLD: 4294967296
      CCL_SYCL_ALLTOALL_TMP_BUF: 1
    source: https://github.com/intel/llm-scaler/issues/595

  - name: ccl-no-sycl-kernels
    reason: oneCCL does not use its SYCL kernels.
    cost: a third to half of throughput, as reported
    costly: true
    several-devices: true
    platforms: [xpu]
    env: {CCL_ENABLE_SYCL_KERNELS: 0}
    changes:
      # The all-reduce can then no longer be captured.
      - {versions: ">=0.31", args: {compilation-config.cudagraph_mode: NONE}}
    source: https://github.com/vllm-project/vllm/issues/41663

  - name: ccl-no-p2p
    reason: Traffic between the Arc cards goes through the host.
    cost: about 15% of throughput on large batches, as reported
    several-devices: true
    platforms: [xpu]
    env: {CCL_TOPO_P2P_ACCESS: 0}
    source: https://github.com/intel/llm-scaler/blob/main/vllm/README.md

  - name: ccl-ring
    reason: oneCCL uses its ring all-reduce.
    cost: 30% of throughput or far more, as reported
    costly: true
    several-devices: true
    platforms: [xpu]
    versions: ">=0.27,<0.31"
    env: {CCL_ALLREDUCE: ring}
    source: https://github.com/uxlfoundation/oneCCL/issues/215

  - name: less-memory
    reason: vLLM's share of the card's memory is 0.05 lower, down to 0.5.
    relative: 0.05 below your value
    cost: a smaller KV cache
    computed: lower_share
    sets: gpu-memory-utilization
    memory: true
    opposes: more-memory
    changes:
      # A saved plan has the cache's size, which would beat the share.
      - &no-saved-plan {when: {env: {VLLM_ENABLE_STARTUP_PLAN: 1}}, env: {VLLM_ENABLE_STARTUP_PLAN: 0}}
    source: https://github.com/vllm-project/vllm/issues/14452

  - name: more-memory
    reason: vLLM's share of the card's memory is higher by 0.05 or by what is missing, up to 0.95.
    relative: 0.05 above your value, up to 0.95
    cost: less room beside the KV cache
    computed: higher_share
    sets: gpu-memory-utilization
    memory: true
    opposes: less-memory
    changes: [*no-saved-plan]
    source: https://github.com/eugr/spark-vllm-docker/issues/396

  - name: smaller-kv-cache
    reason: A KV cache of fixed size is a fifth smaller.
    cost: a smaller KV cache
    versions: ">=0.10.2"
    computed: smaller_cache
    sets: kv-cache-memory-bytes
    memory: true
    loses-compile-cache: {versions: "<0.26"}
    source: https://github.com/vllm-project/vllm/issues/53787

  - name: fewer-sequences
    reason: vLLM runs half as many requests at once, or the number that it printed.
    relative: at half of your value
    cost: more queueing under heavy load
    refused-with: [caps-active-sequences]
    computed: fewer_sequences
    sets: max-num-seqs
    memory: true
    loses-compile-cache: true
    source: https://github.com/vllm-project/recipes/pull/551

  - name: larger-batches
    reason: A batch has as many tokens as vLLM says that one item or block needs.
    cost: a little more memory for activations
    computed: printed_batch
    sets: max-num-batched-tokens
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/34445

  - name: shorter-context
    reason: The context is as long as vLLM says will fit.
    cost: longer requests are refused
    computed: printed_length
    sets: max-model-len
    memory: true
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/49064

  - name: default-kv-dtype
    reason: The KV cache has the model's own dtype.
    cost: half as many tokens fit in the cache
    visible: true
    args: {kv-cache-dtype: auto}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/45540

  - name: float16
    reason: The model computes in float16.
    cost: slightly different answers; some models overflow
    visible: true
    args: {dtype: float16}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/blob/main/vllm/platforms/cuda.py

  - name: fewer-compile-jobs
    reason: At most four compilers run at a time.
    cost: a slower first start
    platforms: [cuda, rocm]
    env: {MAX_JOBS: 4}
    unless: [{env: {MAX_JOBS: "<4"}}]
    source: https://github.com/flashinfer-ai/flashinfer/pull/3636

  - name: longer-ready-timeout
    reason: vLLM's API server waits a day for its engine. The guard still ends a start that makes no progress.
    cost: no loss of speed
    versions: ">=0.14"
    env: {VLLM_ENGINE_READY_TIMEOUT_S: 86400}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/blob/main/vllm/v1/engine/core_client.py

  - name: pinned-memory-in-wsl
    reason: vLLM pins host memory under WSL2 too.
    cost: some RAM that Windows cannot page out
    versions: ">=0.24"
    env: {VLLM_WSL2_ENABLE_PIN_MEMORY: 1}
    loses-compile-cache: true
    source: https://github.com/vllm-project/vllm/issues/47292

  - name: cached-model
    reason: vLLM loads the model from the local cache, without asking the hub.
    cost: a newer revision on the hub is not seen
    needs-cached-model: true
    env: {HF_HUB_OFFLINE: 1}
    source: https://github.com/huggingface/huggingface_hub/blob/main/src/huggingface_hub/constants.py

  - name: safe-mode
    reason: Every feature that is known to crash is off.
    cost: what its parts cost, which is often half of the speed
    costly: true
    includes:
      - eager
      - no-graphs
      - no-flashinfer-sampler
      - no-xpu-sampler
      - no-deepgemm
      - no-monokernel
      - no-speculation
      - no-async-scheduling
      - no-custom-all-reduce
      - no-symmetric-memory
      - no-flashinfer-all-reduce
    source: https://github.com/vllm-project/vllm/blob/main/docs/usage/troubleshooting.md
