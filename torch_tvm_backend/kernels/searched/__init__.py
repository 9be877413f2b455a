"""Kernels whose schedules MetaSchedule finds."""
