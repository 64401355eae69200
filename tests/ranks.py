"""Run functions on real CPU ranks. Starting ranks is slow, so they are kept from one call to the next."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import psutil

_CONTEXT = multiprocessing.get_context("forkserver")
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2", "qwen3", "t5")]
_LIBRARIES = ["peft", "deepspeed", "bitsandbytes", "pandas", "torch._inductor.config", "transformers.models.auto"]
_CONTEXT.set_forkserver_preload(
    [*_LIBRARIES, *_MODELS, "prefnb.training.trainer", "pytest"]
)  # a rank is a fork of this
_KEPT = {}


def _serve(rank, count, store, pipe):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, count), rank=rank, world_size=count)
    while True:
        try:
            environment, function, arguments, settings = pipe.recv()
        except EOFError:
            os._exit(0)
        os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        gc.freeze()  # DeepSpeed collects garbage several times per engine, and need not search what is already here
        try:
            pipe.send_bytes(pickle.dumps((None, function(*arguments, **settings))))
        except BaseException:
            pipe.send_bytes(pickle.dumps((f"rank {rank}: {traceback.format_exc()}", None)))


class Ranks:
    """`count` processes in one process group."""

    def __init__(self, count):
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        for rank in range(count):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (rank, count, f"{self.folder.name}/store", theirs)
            self.processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def __call__(self, function, *arguments, **settings):
        """Each rank's result of the call. The function must be importable. If it fails, the ranks are ended."""
        results = {}
        try:
            for pipe in self.pipes:
                pipe.send((dict(os.environ), function, arguments, settings))
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, 240)
                assert ready, "the ranks hang"
                error, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                assert error is None, error
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
        self.processes = []
        self.folder.cleanup()


def on_ranks(count, function, *arguments, **settings):
    """Call `function` on `count` ranks that are shared among the tests."""
    if count not in _KEPT or not _KEPT[count].processes:
        _KEPT[count] = Ranks(count)
    results = _KEPT[count](function, *arguments, **settings)
    # DeepSpeed makes new process groups for each engine on a grid and never ends them, and each polls in a thread.
    if psutil.Process(_KEPT[count].processes[0].pid).num_threads() > 70:
        _KEPT[count].close()
    return results


def close_ranks():
    """End the shared ranks, which poll even while they are idle."""
    for kept in _KEPT.values():
        kept.close()
