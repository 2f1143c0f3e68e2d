"""Real processes on gloo over loopback, which stay up and run one function after another."""

import datetime
import multiprocessing
import os
import traceback

import torch
from torch import distributed

PATIENCE = 120  # seconds, after which a rank counts as hung


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    distributed.init_process_group("gloo", f"file://{store}", timeout, size, rank)
    while job := pipe.recv():
        case, arguments = job
        try:
            torch.manual_seed(0)
            case(*arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Cluster:
    def __init__(self, size, folder):
        context = multiprocessing.get_context("forkserver")  # torch is imported once for all
        context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo"])
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, folder / "store", theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, case, *arguments):
        """The first failure, or None. After one, the ranks may be out of step."""
        for pipe in self.pipes:
            pipe.send((case, arguments))
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            if not ready:
                return f"{len(waiting)} ranks hang"
            for pipe in ready:
                waiting.remove(pipe)
                if failure := pipe.recv():
                    return failure
        return None

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
