"""Races torch.compile backends against each other. Its interface is `torch-tvm bench` and that command's JSON.

`runner` schedules one `model_run` per model. That drives a `worker` process, in which a `race` does the measuring.
Only the worker imports torch.
"""
