"""What the trainers ask of a GPU, beyond its streams and tensors."""

import torch


def patches():
    # The simulated device draws from the CPU's generator.
    generators = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    return [
        (torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda")),
        (torch.cuda, "get_device_capability", lambda device=None: (8, 0)),
        (torch.cuda, "empty_cache", lambda: None),
        *((torch.cuda.random, name, function) for name, function in generators.items()),
    ]
