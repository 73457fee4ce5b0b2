"""The `torch.distributed` back end "roundel". Importing this registers it."""

import torch

if torch.distributed.is_available():
    from horovod.torch.distributed._setup import register as _register

    _register()
