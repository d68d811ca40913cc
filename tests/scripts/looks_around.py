"""Rank 0 prints its arguments, what others can see of the job's processes, and what a fork gets. Rank 1 exits."""

import json
import multiprocessing
import sys

import psutil
import torch.distributed as dist

import graphshard as gs


def in_a_fork(job, results):
    try:
        job._components.client._peers[0].shake_hands()
    except gs.InputError as error:
        results.put(str(error))


with gs.connect() as job:
    if job.rank == 0:
        context = multiprocessing.get_context("fork")
        results = context.Queue()
        context.Process(target=in_a_fork, args=(job, results)).start()
        family = [psutil.Process(), *psutil.Process().parents()[:2]]
        processes = [[process.cmdline(), process.environ()] for process in family]
        print(json.dumps({"arguments": sys.argv[1:], "processes": processes, "in a fork": results.get(timeout=60)}))
    dist.barrier()
    sys.exit(7 * job.rank)
