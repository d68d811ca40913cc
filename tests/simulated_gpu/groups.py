"""Process groups. All run on gloo, but each takes only the tensors that its named back ends would."""

import inspect

import torch
import torch.distributed as dist

from .streams import Misuse, current_device, gpu

_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_to_all_single", "broadcast", "reduce")


def _device_types(backend):
    return {"cuda" if name.endswith("nccl") else "cpu" for name in (backend or "gloo,nccl").split(",")}


def replacements():
    """The new value of each function of `torch.distributed` that the simulation replaces."""
    accepted, real = {}, {name: getattr(dist, name) for name in ("init_process_group", "new_group", *_COLLECTIVES)}

    def init_process_group(backend=None, **options):
        real["init_process_group"]("gloo", **options)
        accepted[dist.group.WORLD] = _device_types(backend)

    def new_group(ranks=None, backend=None, **options):
        group = real["new_group"](ranks, backend="gloo", **options)
        accepted[group] = _device_types(backend) if backend else accepted[dist.group.WORLD]
        return group

    def checked(name):
        def collective(*args, **kwargs):
            given = inspect.signature(real[name]).bind(*args, **kwargs).arguments
            device = next(value.device for value in given.values() if torch.is_tensor(value))
            if device.type not in accepted[given.get("group") or dist.group.WORLD]:
                raise Misuse(f"{name}: this process group has no back end for {device.type} tensors")
            if device.type == "cuda" and device != current_device():
                raise Misuse(f"{name}: the tensor is on {device}, and this rank's GPU is {current_device()}")
            gpu.host_collectives += device.type == "cpu"
            return real[name](*args, **kwargs)

        return collective

    return {"init_process_group": init_process_group, "new_group": new_group} | {n: checked(n) for n in _COLLECTIVES}
