"""The training loop, with its batch loaders, losses, optimizers and cached teacher outputs."""
