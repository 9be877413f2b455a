"""Races torch.compile backends against each other. Its interface is `torch-tvm bench` and that command's JSON.

`runner` schedules one `heat` per model. A heat drives a `worker` process, in which a `race` does the measuring.
Only the worker imports torch.
"""
