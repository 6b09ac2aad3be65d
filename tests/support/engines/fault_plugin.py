"""A vllm.general_plugins entry point that makes the real worker follow faults.py."""

import builtins
import ctypes
import os
import signal
import threading
import time

import faults


def register():
    if (fault := faults.due("start", "")).get("do") == "slow":
        time.sleep(fault["seconds"])
    try:
        from vllm.v1.worker.worker_base import WorkerWrapperBase
    except ImportError:  # Up to 0.11.0.
        from vllm.v1.worker.cpu_worker import CPUWorker as WorkerWrapperBase

    real = WorkerWrapperBase.execute_model
    if real.__module__ == __name__:
        return
    steps = {}

    def execute_model(self, scheduler_output, *rest, **more):
        eager = "--enforce-eager" if self.vllm_config.model_config.enforce_eager else ""
        uncached = "" if self.vllm_config.cache_config.enable_prefix_caching else "--no-enable-prefix-caching"
        batch = {request: steps.get(request, -1) + 1 for request in scheduler_output.num_scheduled_tokens}
        steps.update(batch)
        sequences = f"--max-num-seqs {self.vllm_config.scheduler_config.max_num_seqs}"
        settings = f"{eager} {uncached} {sequences} {faults.variables()}"
        for request, step in batch.items():
            fault = faults.due("step", settings, request, step, batch.values())
            _strike(fault)
            _damage(fault, self, scheduler_output)
        return real(self, scheduler_output, *rest, **more)

    WorkerWrapperBase.execute_model = execute_model


def _strike(fault):
    kind, _, message = fault.get("say", "").partition(": ")
    match fault.get("do"):
        case "raise":
            raise getattr(builtins, kind, RuntimeError)(message)
        case "raise-then-hang":
            _log_as_a_worker_does(getattr(builtins, kind, RuntimeError)(message))
            threading.Event().wait()
        case "hang":
            threading.Event().wait()
        case "spin":
            while True:
                pass
        case "compile":
            faults.compile_for(fault["seconds"])
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.string_at(0)


def _damage(fault, worker, step):
    import torch

    with torch.inference_mode():
        if fault.get("do") == "damage-weights" and not vars(worker).get("is_damaged"):
            worker.is_damaged = True
            for name, weight in worker.get_model().named_parameters():
                if "norm" in name or ".ln_" in name:
                    weight.copy_(weight.flip(0))
        if fault.get("do") == "damage-cache" and any(
            new.num_computed_tokens for new in step.scheduled_new_reqs
        ):
            layers = worker.vllm_config.compilation_config.static_forward_context
            for layer in list(layers.values())[1::2]:
                layer.kv_cache.zero_()


def _log_as_a_worker_does(error):
    from vllm.v1.executor.multiproc_executor import logger

    try:
        raise error
    except Exception:
        logger.exception("WorkerProc hit an exception.")
