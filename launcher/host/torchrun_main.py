"""Runs torchrun, with its store on a socket that the agent has already bound.

Left alone, torchrun listens on every interface, on a port that another job may have taken meanwhile.
"""

import gc
import os
import sys

from graphshard.common.lifetime import die_with_parent, module_command


def main() -> None:
    agent, listener, agent_folder, *options = sys.argv[1:]
    die_with_parent(int(agent))
    import socket

    from torch.distributed import TCPStore, run

    if int(listener) >= 0:
        ip, port = socket.socket(fileno=os.dup(int(listener))).getsockname()
        # torchrun's own store is multi-tenant too, so it joins this server and starts none.
        _store = TCPStore(
            ip, port, None, True, wait_for_workers=False, multi_tenant=True, master_listen_fd=int(listener)
        )
    worker = module_command("graphshard.launcher.host.worker", os.getpid(), agent_folder)
    options.append(f"--log-dir={agent_folder}/torchrun")  # or it leaves a folder in /tmp when it is killed
    run.main([*options, "--rdzv-backend=static", "--max-restarts=0", "--monitor-interval=0.1", "--no-python", *worker])
    gc.freeze()  # spares a second of collecting torch's modules


if __name__ == "__main__":
    main()
