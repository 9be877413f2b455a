"""Races torch.compile backends against each other. Its interface is `torch-tvm bench` and that command's JSON.

`runner` drives a `worker` process for each model, in which a `race` does the measuring. Only the worker imports torch.
"""
